"""The rule table: every operator of torch's that the guard checks.

Backward passes of indexing need no rows, as they scatter and gather. Those of pooling and sorting trust only
indices that torch itself made.
"""

from functools import partial

from surefoot._guard.rules import embeddings, indexing, losses, sampling, segments
from surefoot._guard.rules.rule import Rule, never

RULES = (
    Rule(
        "nll_loss",
        "nll_loss_forward nll_loss_backward nll_loss2d_forward nll_loss2d_backward",
        "target",
        losses.class_labels,
        callers=("cross_entropy", "linear_cross_entropy"),
    ),
    Rule(
        "multi_margin_loss",
        "multi_margin_loss multi_margin_loss_backward",
        "target",
        losses.margin_labels,
        raises=(),
    ),
    Rule(
        "multilabel_margin_loss",
        "multilabel_margin_loss_forward multilabel_margin_loss_backward",
        "target",
        losses.label_lists,
        raises=(),
    ),
    Rule(
        "binary_cross_entropy", "binary_cross_entropy", "self target", losses.binary_probabilities, raises=()
    ),
    Rule(
        "ctc_loss",
        "_ctc_loss _ctc_loss_backward _cudnn_ctc_loss",
        "targets target_lengths",
        losses.ctc_labels,
        raises=(),
        safe_on_cpu=never,
    ),
    Rule("one_hot", "one_hot", "self", losses.one_hot_classes, raises=()),
    Rule(
        "embedding",
        "embedding embedding_dense_backward embedding_sparse_backward",
        "indices",
        embeddings.tokens,
    ),
    Rule(
        "embedding",
        "embedding_renorm_",
        "indices",
        embeddings.renormed_tokens,
        callers=("embedding_bag",),
        then=embeddings.look_up_renormed,
    ),
    Rule(
        "embedding_bag",
        "_embedding_bag _embedding_bag_forward_only _embedding_bag_backward "
        "_embedding_bag_per_sample_weights_backward",
        "indices offsets",
        embeddings.bags,
        raises=(),
        safe_on_cpu=embeddings.bags_are_safe,
    ),
    Rule("index", "index", "indices", indexing.advanced),
    Rule("index_put", "_index_put_impl_", "indices", indexing.advanced),
    Rule("index_select", "index_select", "index", indexing.slices),
    Rule("index_add", "index_add index_add_", "index", indexing.slices),
    Rule("index_copy", "index_copy index_copy_", "index", indexing.slices),
    Rule("index_reduce", "index_reduce index_reduce_", "index", indexing.slices),
    Rule("index_fill", "index_fill_", "index", partial(indexing.slices, wraps=True)),
    Rule("take", "take", "index", indexing.flat),
    Rule("put", "put_", "index", indexing.flat),
    Rule("take_along_dim", "take_along_dim", "indices", indexing.taken_along_dim, raises=()),
    Rule("gather", "gather _gather_sparse_backward", "index", indexing.along_dim, raises=()),
    Rule("scatter", "scatter scatter_", "index", indexing.along_dim, raises=()),
    Rule("scatter_add", "scatter_add scatter_add_", "index", indexing.along_dim, raises=()),
    Rule("scatter_reduce", "scatter_reduce scatter_reduce_", "index", indexing.along_dim, raises=()),
    Rule("masked_scatter", "masked_scatter_", "mask", indexing.enough_source, raises=()),
    Rule(
        "masked_scatter",
        "masked_scatter_backward",
        "mask",
        indexing.enough_source_gradient,
        never_deferred=True,
        raises=(),
    ),
    Rule("max_unpool2d", "max_unpool2d", "indices", indexing.unpooled, callers=("max_unpool1d",), raises=()),
    Rule("max_unpool3d", "max_unpool3d", "indices", indexing.unpooled, raises=()),
    Rule("bincount", "bincount", "self", indexing.bins, never_deferred=True, raises=()),
    Rule("searchsorted", "searchsorted", "sorter", indexing.sorter, never_deferred=True, raises=()),
    Rule("lu_unpack", "lu_unpack", "LU_pivots", indexing.pivots, raises=()),
    Rule("_assert_async", "_assert_async", "self", indexing.assertion, raises=()),
    Rule("bernoulli", "bernoulli.default bernoulli.out", "self", sampling.coin_flips, raises=()),
    Rule("bernoulli", "bernoulli_.Tensor", "p", sampling.coin_flips, raises=()),
    Rule("multinomial", "multinomial", "self", sampling.category_weights, raises=()),
    Rule("poisson", "poisson", "self", sampling.rates, raises=()),
    Rule(
        "normal",
        "normal.Tensor_Tensor normal.Tensor_Tensor_out normal.float_Tensor normal.float_Tensor_out",
        "std",
        sampling.deviations,
        raises=(),
    ),
    Rule(
        "repeat_interleave",
        "repeat_interleave.Tensor",
        "repeats",
        segments.repeats,
        raises=(),
        safe_on_cpu=segments.repeats_are_safe,
    ),
    Rule(
        "segment_reduce",
        "segment_reduce _segment_reduce_backward",
        "lengths offsets",
        segments.segments,
        raises=(),
        safe_on_cpu=segments.segments_are_safe,
    ),
    Rule("grouped_mm", "_grouped_mm", "offs", segments.groups, raises=(), safe_on_cpu=never),
    # A sparse tensor shares memory with the indices that it is given.
    Rule(
        "sparse_coo_tensor",
        "sparse_coo_tensor.indices_size",
        "indices",
        segments.coordinates,
        never_deferred=True,
        raises=(),
    ),
    Rule(
        "sparse_compressed_tensor",
        "sparse_compressed_tensor.comp_plain_value_size",
        "compressed_indices plain_indices",
        segments.compressed,
        never_deferred=True,
        raises=(),
    ),
)
