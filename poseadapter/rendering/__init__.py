"""Software rendering of built-in proxies and mesh files into scenes, guides, depth maps and masks."""
