"""Multi-head self-attention, with the arguments and tensor names of timm's."""

from collections.abc import Callable

from kilonet.errors import InputError
from kilonet.graph.ops.attention import AttentionFunction
from kilonet.nn.arguments import only, whole
from kilonet.nn.containers import Identity
from kilonet.nn.dropout import Dropout
from kilonet.nn.functional import concat, sigmoid, split
from kilonet.nn.linear import Linear
from kilonet.nn.module import Module
from kilonet.nn.value import Traced, Value, call

_NO_SCORES = ", as the matrix of scores is never stored"


class Attention(Module):
    """Each of an image's tokens or pixels attends to all of them."""

    def __init__(
        self,
        dim: int,
        num_heads: int = 8,
        attn_head_dim: int | None = None,
        dim_out: int | None = None,
        qkv_bias: bool = False,
        qk_norm: bool = False,
        scale_norm: bool = False,
        proj_bias: bool = True,
        gated: bool = False,
        attn_drop: float = 0.0,
        proj_drop: float = 0.0,
        norm_layer: Callable[[int], Module] | None = None,
    ) -> None:
        only("attn_drop", attn_drop, 0, f"{_NO_SCORES}; use proj_drop or a DropPath")
        self.num_heads = whole("num_heads", num_heads)
        if attn_head_dim is None and whole("dim", dim) % num_heads:
            raise InputError(f"{num_heads} heads must divide the {dim} channels")
        if (qk_norm or scale_norm) and norm_layer is None:
            raise InputError("qk_norm and scale_norm need a norm_layer, such as nn.LayerNorm")
        self.head_dim = whole("attn_head_dim", dim // num_heads if attn_head_dim is None else attn_head_dim)
        self.attn_dim = self.num_heads * self.head_dim
        self.qkv = Linear(dim, 3 * self.attn_dim, qkv_bias)
        self.q_norm, self.k_norm = (norm_layer(self.head_dim) if norm_layer and qk_norm else None for _ in range(2))
        self.norm = norm_layer(self.attn_dim) if norm_layer and scale_norm else Identity()
        self.gate = Linear(dim, self.attn_dim, qkv_bias) if gated else None
        self.proj = Linear(self.attn_dim, dim_out or dim, proj_bias)
        self.proj_drop = Dropout(proj_drop) if proj_drop else Identity()

    def forward(self, x: Traced, attn_mask: None = None, is_causal: bool = False) -> Value:
        if attn_mask is not None or is_causal:
            raise InputError(f"attn_mask and is_causal are not supported{_NO_SCORES}")
        y = self.norm(call(AttentionFunction(heads=self.num_heads), self._normalised(self.qkv(x))))
        projected: Value = self.proj_drop(self.proj(y * sigmoid(self.gate(x)) if self.gate else y))
        return projected

    def _normalised(self, qkv: Value) -> Value:
        """A norm acts on all of a value's channels, so each head's queries and keys are cut out for it."""
        if self.q_norm is None or self.k_norm is None:
            return qkv
        q, k, v = split(qkv, self.attn_dim)
        queries = concat([self.q_norm(head) for head in split(q, self.head_dim)])
        keys = concat([self.k_norm(head) for head in split(k, self.head_dim)])
        return concat([queries, keys, v])
