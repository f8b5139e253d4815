"""Times foveal's operators beside plain PyTorch and any installed peer. Run it as `python -m bench`."""
