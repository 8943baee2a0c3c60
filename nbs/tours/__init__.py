"""The tours for JupyterLab, shipped as notebooks."""
