"""The studio: an interactive layout editor that generates images through the HTTP API.

- `page/`: the front end, which holds all per-tab state
- `app`: the API and the studio-only endpoints
- `results`: storage of generated and uploaded images
- `files`: loading of uploaded files, and the command that reproduces an image
- `projection`: what the page draws for a 3D scene, and conversion between 2.5D and 3D
- `preview`: the image that controls generation
- `depth_order`: the "Bring forward" and "Send back" operations
"""
