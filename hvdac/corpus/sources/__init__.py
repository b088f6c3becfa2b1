"""Sources, which list and read named files: folders, archives and object storage."""
