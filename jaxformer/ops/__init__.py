"""The same mathematics as `nn/`, faster, and the description of the device that the fast paths are chosen for."""
