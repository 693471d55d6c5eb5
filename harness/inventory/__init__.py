"""What the engines share to list an artifact's items: settings, side files, and the reference's own items."""
