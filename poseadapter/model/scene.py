"""The scene transformer (section 3.2): self-attention between object tokens."""

from einops import rearrange
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention


class SceneLayer(nn.Module):
    """A pre-norm transformer layer.

    `nn.TransformerEncoderLayer` reads its children's weights without calling them, which breaks offloading.
    """

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.to_qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width, bias=False))
        self.to_out = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, tokens: Tensor, bias: Tensor) -> Tensor:
        q, k, v = rearrange(self.to_qkv(tokens), "b n (qkv h d) -> qkv b h n d", qkv=3, h=self.heads)
        attended = scaled_dot_product_attention(q, k, v, bias.to(q.dtype))
        tokens = tokens + self.to_out(rearrange(attended, "b h n d -> b n (h d)"))
        return tokens + self.feed_forward(tokens)


class SceneTransformer(nn.Module):
    """Maps object tokens to scene tokens. It has no position embeddings, so it is permutation-equivariant."""

    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        heads = width // 64 if width % 64 == 0 else 1
        self.layers = nn.ModuleList(SceneLayer(width, heads) for _ in range(layers))
        self.norm = nn.LayerNorm(width)

    def forward(self, tokens: Tensor, bias: Tensor) -> Tensor:
        """Transform the (B, N, D) `tokens`. The (B, 1, 1, N) attention `bias` masks the padding."""
        for layer in self.layers:
            tokens = layer(tokens, bias)
        return self.norm(tokens)
