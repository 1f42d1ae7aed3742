"""The names in `mmcv._ext`."""

from surefoot.compat._mmcv.attention import ms_deform_attn_backward, ms_deform_attn_forward
from surefoot.compat._mmcv.carafe import (
    carafe_backward,
    carafe_forward,
    carafe_naive_backward,
    carafe_naive_forward,
)
from surefoot.compat._mmcv.focal_loss import (
    sigmoid_focal_loss_backward,
    sigmoid_focal_loss_forward,
    softmax_focal_loss_backward,
    softmax_focal_loss_forward,
)
from surefoot.compat._mmcv.nms import iou3d_nms3d_forward, iou3d_nms3d_normal_forward, nms, nms_rotated
from surefoot.compat._mmcv.overlaps import (
    bbox_overlaps,
    box_iou_rotated,
    diff_iou_rotated_sort_vertices_forward,
    iou3d_boxes_overlap_bev_forward,
)
from surefoot.compat._mmcv.pointnet import (
    assign_score_withk_backward,
    assign_score_withk_forward,
    ball_query_forward,
    furthest_point_sampling_forward,
    furthest_point_sampling_with_dist_forward,
    gather_points_backward,
    gather_points_forward,
    group_points_backward,
    group_points_forward,
    knn_forward,
    stack_ball_query_forward,
    stack_group_points_backward,
    stack_group_points_forward,
    three_interpolate_backward,
    three_interpolate_forward,
    three_nn_forward,
)
from surefoot.compat._mmcv.points import (
    points_in_boxes_all_forward,
    points_in_boxes_cpu_forward,
    points_in_boxes_part_forward,
)
from surefoot.compat._mmcv.polygons import (
    box_iou_quadri,
    chamfer_distance_backward,
    chamfer_distance_forward,
    convex_giou,
    convex_iou,
    min_area_polygons,
    nms_quadri,
    points_in_polygons_forward,
)
from surefoot.compat._mmcv.rearranging import (
    active_rotated_filter_backward,
    active_rotated_filter_forward,
    masked_col2im_forward,
    masked_im2col_forward,
    psamask_backward,
    psamask_forward,
)
from surefoot.compat._mmcv.roi_align import (
    riroi_align_rotated_backward,
    riroi_align_rotated_forward,
    roi_align_backward,
    roi_align_forward,
    roi_align_rotated_backward,
    roi_align_rotated_forward,
)
from surefoot.compat._mmcv.sampling import (
    deform_roi_pool_backward,
    deform_roi_pool_forward,
    rotated_feature_align_backward,
    rotated_feature_align_forward,
)
from surefoot.compat._mmcv.scatter import dynamic_point_to_voxel_backward, dynamic_point_to_voxel_forward
from surefoot.compat._mmcv.soft_nms import nms_match, softnms
from surefoot.compat._mmcv.sparse import (
    fused_indice_conv_forward,
    get_indice_pairs_2d_forward,
    get_indice_pairs_3d_forward,
    indice_conv_backward,
    indice_conv_forward,
    indice_maxpool_backward,
    indice_maxpool_forward,
)
from surefoot.compat._mmcv.sync_bn import (
    sync_bn_backward_data,
    sync_bn_backward_param,
    sync_bn_forward_mean,
    sync_bn_forward_output,
    sync_bn_forward_var,
)
from surefoot.compat._mmcv.version1 import (
    iou3d_boxes_iou3d_forward,
    iou3d_boxes_iou_bev_forward,
    iou3d_nms_forward,
    iou3d_nms_normal_forward,
)
from surefoot.compat._mmcv.voxels import dynamic_voxelize_forward, hard_voxelize_forward
from surefoot.compat._shared.build_facts import get_compiler_version
from surefoot.compat._shared.build_facts import get_cuda_version as get_compiling_cuda_version
from surefoot.compat._shared.deform_conv import (
    deform_conv_backward_input,
    deform_conv_backward_parameters,
    deform_conv_forward,
    modulated_deform_conv_backward,
    modulated_deform_conv_forward,
)
from surefoot.compat._stand_ins import absent_operators

__getattr__ = absent_operators("mmcv._ext")

__all__ = [
    "__getattr__",
    "active_rotated_filter_backward",
    "active_rotated_filter_forward",
    "assign_score_withk_backward",
    "assign_score_withk_forward",
    "ball_query_forward",
    "bbox_overlaps",
    "box_iou_quadri",
    "box_iou_rotated",
    "carafe_backward",
    "carafe_forward",
    "carafe_naive_backward",
    "carafe_naive_forward",
    "chamfer_distance_backward",
    "chamfer_distance_forward",
    "convex_giou",
    "convex_iou",
    "deform_conv_backward_input",
    "deform_conv_backward_parameters",
    "deform_conv_forward",
    "deform_roi_pool_backward",
    "deform_roi_pool_forward",
    "diff_iou_rotated_sort_vertices_forward",
    "dynamic_point_to_voxel_backward",
    "dynamic_point_to_voxel_forward",
    "dynamic_voxelize_forward",
    "furthest_point_sampling_forward",
    "furthest_point_sampling_with_dist_forward",
    "fused_indice_conv_forward",
    "gather_points_backward",
    "gather_points_forward",
    "get_compiler_version",
    "get_compiling_cuda_version",
    "get_indice_pairs_2d_forward",
    "get_indice_pairs_3d_forward",
    "group_points_backward",
    "group_points_forward",
    "hard_voxelize_forward",
    "indice_conv_backward",
    "indice_conv_forward",
    "indice_maxpool_backward",
    "indice_maxpool_forward",
    "iou3d_boxes_iou3d_forward",
    "iou3d_boxes_iou_bev_forward",
    "iou3d_boxes_overlap_bev_forward",
    "iou3d_nms3d_forward",
    "iou3d_nms3d_normal_forward",
    "iou3d_nms_forward",
    "iou3d_nms_normal_forward",
    "knn_forward",
    "masked_col2im_forward",
    "masked_im2col_forward",
    "min_area_polygons",
    "modulated_deform_conv_backward",
    "modulated_deform_conv_forward",
    "ms_deform_attn_backward",
    "ms_deform_attn_forward",
    "nms",
    "nms_match",
    "nms_quadri",
    "nms_rotated",
    "points_in_boxes_all_forward",
    "points_in_boxes_cpu_forward",
    "points_in_boxes_part_forward",
    "points_in_polygons_forward",
    "psamask_backward",
    "psamask_forward",
    "riroi_align_rotated_backward",
    "riroi_align_rotated_forward",
    "roi_align_backward",
    "roi_align_forward",
    "roi_align_rotated_backward",
    "roi_align_rotated_forward",
    "rotated_feature_align_backward",
    "rotated_feature_align_forward",
    "sigmoid_focal_loss_backward",
    "sigmoid_focal_loss_forward",
    "softmax_focal_loss_backward",
    "softmax_focal_loss_forward",
    "softnms",
    "stack_ball_query_forward",
    "stack_group_points_backward",
    "stack_group_points_forward",
    "sync_bn_backward_data",
    "sync_bn_backward_param",
    "sync_bn_forward_mean",
    "sync_bn_forward_output",
    "sync_bn_forward_var",
    "three_interpolate_backward",
    "three_interpolate_forward",
    "three_nn_forward",
]
