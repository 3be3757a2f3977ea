"""Run folders, checkpoints, loading and exporting. Only here is orbax imported."""
