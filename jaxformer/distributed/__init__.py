"""Meshes of devices, the processes that drive them, and their memory."""
