"""Calls of PyTorch that between them use every rule. `x` is (batch, 4, 6) in float64, and `i` (batch, 4) below 4."""

import torch
import torch.nn.functional as F

UNARY = (
    "exp exp2 expm1 sin cos tan sinh cosh tanh atan asinh erf erfc abs square sign floor ceil trunc round neg sigmoid "
    "isnan isinf isfinite logical_not positive clone"
)
OF_FRACTIONS = "log log2 log10 log1p sqrt rsqrt reciprocal asin acos atanh lgamma"
BINARY = (
    "maximum minimum max min remainder fmod logical_and logical_or logical_xor eq ne lt le gt ge mul multiply atan2 "
    "hypot logaddexp true_divide"
)
ACTIVATIONS = (
    "relu relu6 silu mish hardswish hardsigmoid hardtanh leaky_relu gelu glu softplus logsigmoid elu celu selu "
    "hardshrink softshrink"
)


def arithmetic(x, i):
    y, p, mask, k = x.flip(2) * 2, x.sigmoid(), x > 0, i[..., None] - 2
    yield from (getattr(torch, name)(x) for name in UNARY.split())
    yield from (getattr(torch, name)(p) for name in OF_FRACTIONS.split())
    yield from (getattr(torch, name)(x, y) for name in BINARY.split())
    yield from (torch.acosh(p + 1), torch.add(x, y, alpha=2), torch.sub(x, y, alpha=3), 1 - x, x / 3, 2 / y, p**x, 2**x)
    yield from (torch.div(a, 3, rounding_mode=mode) for a in (x.detach(), k) for mode in ("floor", "trunc"))
    yield from (k // 2, k / 2, k * 0.5, k * x.float(), x.float() * x[0, 0, 0], i.int() + i[0, 0], (i / 1).half() + i)
    yield from (mask & (y > 0), mask | (y > 0), mask ^ (y > 0), ~mask, mask + 1, k.sqrt().nan_to_num())
    yield from (torch.bitwise_and(i, 1), torch.bitwise_or(i, 1), torch.bitwise_xor(i, 1))
    yield from (x.round().clamp(-1, 1) + x.clamp(y.floor()), x.clip(max=0), x.clamp_min(0.1), x.clamp_max(0.1))
    yield from (torch.where(mask, x, y), torch.where(mask, 1.0, x), torch.where(mask, x, 0), torch.where(mask, 1, 0.5))
    yield from (x.masked_fill(mask, 2), torch.addcmul(x, y, p, value=2), torch.lerp(x, y, p), torch.outer(*x[0, :2]))
    yield from (x @ y.mT, x.bmm(y.mT), x[0].mm(y[0].t()), x[0].mv(y[0, 0]), torch.einsum("bij,bkj->bik", x, y))
    yield from (torch.addmm(x[0, 0, :4], x[0], y[0].T, beta=2, alpha=3), torch.baddbmm(x[..., :4], x, y.mT, beta=0))
    yield from (x[0, 0].dot(y[0, 1]), x[0, 0].vdot(y[0, 1]), x[0].H)
    yield from (torch._weight_norm(x[0], p[0, :1], 1), torch._weight_norm(x[0], p[0, 0, 0], -1))


def creation(x, i):
    n = x.shape[0]
    yield from (x.float(), i.to(x.dtype), i.type_as(x), x.mT.contiguous(), x.detach() * x, x + torch.tensor([2.0]))
    yield from (torch.zeros(n), torch.ones(n, dtype=torch.int32), torch.full((n,), 2), torch.empty(n).zero_())
    yield from (x.new_zeros(n), x.new_ones(n), i.new_full((n,), 3), x.new_empty(n).fill_(2), torch.eye(3))
    yield from (torch.zeros_like(x), torch.ones_like(i), torch.full_like(x, 2), torch.empty_like(x).copy_(x[0]))
    yield from (torch.arange(n), torch.arange(1, n + 1, 0.5), torch.linspace(0, 1, 5), torch.scalar_tensor(n))
    yield from (x * n**0.5, x / x.numel(), x[: (n + 1) // 2], torch.ops.aten.alias(x), x.bool())
    yield from (torch.rand(n) < 1, torch.rand_like(x) >= 0, torch.randn(n).isfinite(), torch.randn_like(x).isfinite())
    yield from (torch.bernoulli((x > 0).double()), x.new_empty(n).bernoulli_(1.0))


def shapes(x, i):
    yield from (
        x.view(-1, 6),
        x.mT.reshape(-1, 3),
        x.flatten(1).view_as(x),
        x.reshape_as(x.mT),
        x.unflatten(-1, (2, 3)),
    )
    yield from (x.unsqueeze(1).squeeze((1, 2)), x[0, :1].squeeze(), x.transpose(0, 2), x.permute(1, 2, 0))
    yield from (x.movedim(0, 2), x.moveaxis(2, 1), x[:, :1].expand(-1, 3, 6), x[0].broadcast_to((2, 4, 6)))
    yield from (x[0].expand_as(x), *torch.broadcast_tensors(x, x[0]), *torch.meshgrid(x[0, 0], x[0, 1], indexing="xy"))
    yield from (x.repeat(2, 1, 2, 1), x.repeat_interleave(2, 1), x.roll((1, 2), (1, 2)), x.roll(5), x.tril(), x.triu(1))
    yield from (torch.cat([x, i[..., None]], 2), torch.concat([x, x.new_zeros(0)]), torch.stack([x, x], 1))
    yield from (*x.split(4, 2), *x.split([1, 3], 1), *x.chunk(4, 2), *x.unbind(1), torch.concatenate([x, x]))


def indexing(x, i):
    assigned = x.clone()
    assigned[:, i[0, :1]] = x[:, :1] * 3
    yield from (x[:, 1:, ::2], x[..., -2:], x.narrow(2, -3, 2), x[:, -1], x.index_select(2, i[0]), x[:, i], assigned)
    yield from (x[:, i[0], i[0]], x.gather(2, i[:, :2, None]), x.index_add(1, i[0], x.exp(), alpha=2))
    places = i[..., None].expand(-1, -1, 6)
    yield from (x.scatter_add(1, places, x.exp()), x.clone().scatter_reduce_(1, places, x.sin(), "amax"))
    yield x.scatter_reduce(1, places, x.exp(), "mean", include_self=False)
    yield from (*x.sort(1, descending=True), *i.sort(dim=1, stable=True), *x.topk(2), *x.topk(2, 1, largest=False))


def reductions(x, i):
    yield from (getattr(x, name)(1, keepdim=True) for name in ["amax", "amin", "argmax", "argmin", "logsumexp", "prod"])
    yield from (x.sum(), x.sum((0, 2)), (x > 0).sum(1), i.int().sum(), x.mean(), x.mean(-1), x.max(), x.min())
    yield from ((x > 0).any(1), (x > 0).all(), *x.max(1), *(x.round() + x - x.detach()).min(2, keepdim=True))
    yield from (x.var(), x.var(1, unbiased=False), x.std((1, 2), correction=2), x.norm(dim=1), F.normalize(x))
    yield from (torch.linalg.norm(x[0], dim=1), torch.linalg.norm(x[0]), torch.linalg.norm(x[0], 1, keepdim=True))
    yield from (x.cumsum(1), (x > 0).cumsum(2), x.cumprod(2), x.diff(dim=1), x.diff(2, prepend=x[..., :1]))


def layers(x, i):
    w, image = x[0] + x[-1], x[:, None]
    yield from (getattr(F, name)(x * 3) for name in ACTIVATIONS.split())
    yield from (
        F.linear(x, w, w[:, 0]),
        F.prelu(x, w[:, 0]),
        x.softmax(1),
        x.log_softmax(2),
        F.gelu(x, approximate="tanh"),
    )
    yield from (F.rms_norm(x, (6,), w[0]), F.layer_norm(x, (6,), w[0], w[1]), F.group_norm(x, 2), F.one_hot(i, 5))
    yield from (F.pad(x, (1, 2), value=3), F.pad(x, (1, 2), "reflect"), F.embedding(i, w, 1), F.dropout(x, 1.0))
    yield from (F.conv1d(x, w.view(2, 4, 3), padding="same"), F.conv2d(image, w.view(4, 1, 2, 3), w[:, 0], 2, 1))
    yield from (F.conv_transpose1d(x, w.view(4, 2, 3), None, 2), F.conv_transpose2d(image, w.view(1, 4, 2, 3)))
    yield from (
        F.max_pool1d(x, 2),
        F.max_pool2d(image, 3, 2, 1),
        F.avg_pool1d(x, 2),
        F.avg_pool2d(image, 3, ceil_mode=True),
    )
    yield from (F.adaptive_avg_pool1d(x, 4), F.adaptive_avg_pool2d(image, (3, 2)), F.dropout2d(image, 1.0))
    yield from (F.interpolate(x, 7), F.interpolate(x, 7, mode="linear"), F.interpolate(image, scale_factor=2))
    yield F.interpolate(image, (5, 9), mode="bilinear", align_corners=True)
    yield from (getattr(F, f"{name}_loss")(x, x.flip(1)) for name in ["mse", "l1", "smooth_l1", "huber"])
    target = x.detach().flip(1).sigmoid()
    yield from (
        F.binary_cross_entropy(x.sigmoid(), target),
        F.binary_cross_entropy_with_logits(x, target, reduction="none"),
    )
    yield from (F.cross_entropy(x.mT, i, label_smoothing=0.1), F.nll_loss(x.mT, i, reduction="sum"))
    yield F.scaled_dot_product_attention(image, image.exp(), image, is_causal=True)
    yield from (F.batch_norm(x, None, None, training=True), F.instance_norm(x, weight=w[:, 0]), F.threshold(x, 0.5, -1))
    yield from (F.pixel_shuffle(x[..., None], 2), F.pixel_unshuffle(image, 2), F.cosine_similarity(x, x.exp()))
    grid = F.affine_grid(x[:, :2, :3], (x.shape[0], 1, 3, 2), align_corners=False)
    yield from (F.grid_sample(image, grid, "bicubic", "reflection", True), F.fold(x, (3, 4), 2))
    yield F.unfold(image, 2, padding=1)
    volume, kernel = image.unflatten(3, (2, 3)), w.view(1, 1, 4, 2, 3)
    yield from (F.conv3d(volume, kernel, padding=1), F.conv_transpose3d(volume, kernel), F.max_pool3d(volume, 2))
    yield from (F.avg_pool3d(volume, 2), F.adaptive_avg_pool3d(volume, 2), F.bilinear(x, x[..., :4], w.T[None]))
    yield from (F.interpolate(volume, (3, 4, 5), mode=mode) for mode in ("nearest", "trilinear"))


def aliases(x, i):
    x.sub_(0.25)
    y, z, mask = x * 2, x * 3, x > 0
    rows, left, right, other = y[:, 1:3], z[..., :3], z.narrow(2, 3, 3), y.mT.reshape(-1)  # the last is a copy
    rows.mT[:, ::2] *= x[:, :2, :3].mT
    y[:, 2] += 1
    right.mul_(left.clone()).relu_()
    other.zero_()
    mask.unbind(1)[1].fill_(True)
    mask &= y > 0
    yield from (y.clone(), rows.clone(), z, left, mask)
    u, v, w, out = x + 1, x + 2, x + 3, x.new_zeros(4, 6)
    F.dropout(w, 0.5, False).add_(1)
    wide = torch.broadcast_tensors(out, x)[0]
    torch.add(x.detach()[0], 1, out=out)
    yield from (w * x.data, wide * x)
    with torch.no_grad():
        frozen, same = x.sin(), x.double()
        u.clamp_(0, 1)
    v.detach()[:, 0] = 5
    yield from (u * x, v * x, frozen * x, same * x, (x * 5).unsqueeze_(1))


GROUPS = [arithmetic, creation, shapes, indexing, reductions, layers, aliases]
