"""The hand-written kernel of each op that has one. It takes the op, and then what the op's `forward` takes."""

from collections.abc import Callable
from functools import partial

from locograd._backends.namespace import Array, Namespace
from locograd._base.dtypes import FLOAT32, DType
from locograd._graph import Op
from locograd._kernels.cpu import along_axis, attention, contract, messages, philox, pooling, recurrent
from locograd._kernels.cpu.convolution.launch import conv_weight_grad, convolve
from locograd._kernels.cpu.fourier.launch import fft
from locograd._kernels.cpu.fused.launch import convert
from locograd._kernels.cpu.threads.splitting import SplitKernel, with_one_blas_thread
from locograd._kernels.splits import Split
from locograd._ops.fourier.lines import Fft
from locograd._ops.indexing.gather import ScatterAdd, ScatterAddAlong, Take, TakeAlong
from locograd._ops.indexing.messages import ScatterMessages, SumMessages
from locograd._ops.indexing.points import ScatterPoints
from locograd._ops.indexing.sparse_rows import Lookup, SparseRows
from locograd._ops.linalg.contract import Contract, HalfContract
from locograd._ops.nn.attention import Attention, AttentionBack
from locograd._ops.nn.convolution import ConvInputGrad, Convolve, ConvWeightGrad
from locograd._ops.nn.pooling import PoolSpread, PoolTake, PoolWinners
from locograd._ops.nn.recurrent import Recur, RecurBack
from locograd._ops.random import RandomBits

KERNELS: dict[type[Op], Callable[..., Array]] = {
    Attention: attention.attention,
    AttentionBack: attention.attention_back,
    Contract: contract.contract,
    HalfContract: contract.contract,
    Convolve: convolve,
    ConvInputGrad: convolve,
    ConvWeightGrad: conv_weight_grad,
    Fft: fft,
    PoolWinners: pooling.pool_winners,
    PoolTake: pooling.pool_take,
    PoolSpread: pooling.pool_spread,
    Recur: recurrent.recur,
    RecurBack: recurrent.recur_back,
    RandomBits: philox.random_bits,
    Take: messages.take,
    Lookup: messages.take,
    ScatterAdd: messages.scatter_add,
    SparseRows: messages.scatter_add,
    TakeAlong: along_axis.take_along,
    ScatterAddAlong: along_axis.scatter_add_along,
    ScatterPoints: messages.scatter_points,
    ScatterMessages: messages.scatter_messages,
    SumMessages: messages.sum_messages,
}
_LIGHT = (Take, Lookup, ScatterAdd, SparseRows, PoolWinners, PoolTake, PoolSpread)  # little arithmetic an element


def kernel_for(op: Op, threads: int, splits: tuple[Split, ...]) -> Callable[..., Array]:
    """It takes what the op's `forward` does."""
    function = partial(KERNELS[type(op)], op)
    if isinstance(op, HalfContract):
        in_float32 = partial(_between_casts, kernel_for(op.wide, threads, splits), op.dtype, threads)
        return partial(function, threads=threads, otherwise=in_float32)
    if threads > 1 and isinstance(op, Contract):  # its kernel has a quicker way to share them
        by_blas = partial(with_one_blas_thread, SplitKernel(op.forward, splits, threads))
        return partial(function, threads=threads, otherwise=by_blas)
    if isinstance(op, Attention | AttentionBack):  # likewise
        return partial(function, threads=threads)
    return SplitKernel(function, splits, threads, isinstance(op, _LIGHT)) if splits else function


def _between_casts(wide: Callable[..., Array], dtype: DType, threads: int, xp: Namespace, *operands: Array) -> Array:
    return convert(xp, wide(xp, *(convert(xp, operand, FLOAT32, threads) for operand in operands)), dtype, threads)
