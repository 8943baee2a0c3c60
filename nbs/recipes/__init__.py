"""The papermill recipes, shipped as notebooks."""
