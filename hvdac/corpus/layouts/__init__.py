"""The manifests and folders in which corpora describe their recordings."""
