"""ComfyUI nodes that are a client of `poseadapter serve`. They run on ComfyUI's Python, and never import poseadapter.

- `nodes`: the node definitions
- `layouts`: the value that passes between the nodes
- `client`: the HTTP client
- `images`: conversion between ComfyUI's tensors and PNG files
"""

from comfy_api.latest import ComfyExtension, io

from .nodes import NODES


class PoseAdapterExtension(ComfyExtension):
    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return NODES


async def comfy_entrypoint() -> PoseAdapterExtension:
    return PoseAdapterExtension()
