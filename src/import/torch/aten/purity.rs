//! What is known of the ATen operators that may stay opaque. Any other is taken to have effects.

use super::value::{Call, Value, is_listed, out_of_place, split_target};
use super::view::is_view;
use crate::import::torch::program::{Argument, Body};
use crate::ir::Purity;

const PURE: &str = "abs acos acosh add addbmm addcdiv addcmul addmm addmv addr all amax amin \
    aminmax any arange argmax argmin argsort asin asinh atan atan2 atanh avg_pool1d avg_pool2d \
    avg_pool3d adaptive_avg_pool2d _adaptive_avg_pool2d baddbmm batch_norm binary_cross_entropy \
    binary_cross_entropy_with_logits bitwise_and bitwise_left_shift bitwise_not bitwise_or \
    bitwise_right_shift bitwise_xor block_diag bmm bucketize cat cdist ceil cholesky \
    cholesky_inverse cholesky_solve clamp clamp_max clamp_min clone complex constant_pad_nd conv1d \
    conv2d conv3d convolution copy copysign cos cosh count_nonzero cummax cummin cumprod diag \
    diag_embed diagonal_scatter digamma div dot elu elu_backward embedding eq erf erfc erfinv exp \
    exp2 expm1 eye fill flip floor floor_divide fmax fmin fmod frac full full_like gather ge gelu \
    gelu_backward glu group_norm gt hardsigmoid hardswish hardtanh hypot index index_select \
    _int_mm inverse isclose isfinite isinf isnan kron l1_loss layer_norm le leaky_relu lerp lgamma \
    linalg_cholesky linalg_cholesky_ex linalg_cross linalg_det linalg_eigh _linalg_eigh \
    linalg_eigvalsh linalg_inv linalg_inv_ex linalg_matrix_exp linalg_matrix_power linalg_pinv \
    linalg_qr linalg_slogdet linalg_solve linalg_solve_ex _linalg_solve_ex linalg_solve_triangular \
    linalg_svd _linalg_svd linalg_svdvals linalg_vector_norm linear linspace log log10 log1p log2 \
    log_sigmoid log_softmax _log_softmax _log_softmax_backward_data logaddexp logcumsumexp \
    logical_and logical_not logical_or logit logsumexp __lshift__ lt masked_fill matmul max \
    max_pool2d max_pool2d_with_indices maximum mean min minimum mish mm mul mv nan_to_num nansum \
    native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_functional \
    _native_batch_norm_legit_no_training native_group_norm native_layer_norm ne neg \
    nll_loss_backward nll_loss_forward ones ones_like polar pow prod reciprocal relu remainder \
    repeat rms_norm _fused_rms_norm roll round __rshift__ rsqrt rsub scalar_tensor _scaled_mm \
    _grouped_mm searchsorted select_backward select_scatter sgn sigmoid sign signbit silu \
    silu_backward sin sinh slice_backward slice_scatter smooth_l1_loss softmax _softmax \
    _softmax_backward_data softplus sort sqrt square stack std sub sum take take_along_dim tan \
    tanh tensordot tile _to_copy trace tril triu trunc var var_mean where xlogy zeros zeros_like";

/// These may use atomics, or break ties in any way.
const NONDETERMINISTIC: &str = "bincount convolution_backward cumsum embedding_backward \
    embedding_dense_backward histc index_add index_copy index_put _unsafe_index_put index_reduce \
    kthvalue max_pool2d_with_indices_backward median native_layer_norm_backward put scatter \
    scatter_add scatter_reduce topk _unsafe_masked_index_put_accumulate";

const HOST: &str = "add and_ eq floordiv ge getitem gt le lt mod mul ne neg or_ pow sub truediv \
    sym_float sym_int sym_ite sym_max sym_min sym_not sym_sum";

/// `understood` says that the operator has a translation, though not for this call.
pub(super) fn of_call(call: &Call, understood: bool) -> Purity {
    let subgraphs = call.values().filter_map(Value::subgraph);
    let is_zero = |position: usize| {
        let dropout = call.arguments.get(position).or(call.keyword("dropout_p"));
        dropout.is_none_or(|dropout| dropout.equals(0.0))
    };
    // A script names a branch that it cannot print. Attention's may only compute scores and masks.
    let is_unseen = |value: &Value| matches!(value, Value::Constant(Argument::Global(name)) if name.starts_with("self."));
    match of_operator(call.namespace, call.name, is_zero) {
        _ if call.values().any(is_unseen) && !call.name.starts_with("flex_") => Purity::Effectful,
        Some(purity) => subgraphs.map(|body| of_body(body)).fold(purity, weaker),
        None if understood => Purity::Pure,
        None => of_unlisted(call.namespace),
    }
}

/// ATen has no operator that communicates.
pub(super) fn of_unlisted(namespace: &str) -> Purity {
    if matches!(namespace, "aten" | "prims") { Purity::Ordered } else { Purity::Effectful }
}

fn of_body(body: &Body) -> Purity {
    let mut purity = Purity::Pure;
    for statement in &body.statements {
        let (namespace, name, _) = split_target(&statement.target);
        let own = of_operator(namespace, name, |_| false).unwrap_or(of_unlisted(namespace));
        purity = weaker(purity, own);
        statement.walk(&mut |argument| {
            if let Argument::Subgraph(inner) = argument {
                purity = weaker(purity, of_body(inner));
            }
        });
    }
    purity
}

/// `is_zero` tells whether the probability of dropout, at this position, is 0.
fn of_operator(namespace: &str, name: &str, is_zero: impl Fn(usize) -> bool) -> Option<Purity> {
    match namespace {
        "_operator" | "operator" | "torch" => return is_listed(HOST, name).then_some(Purity::Pure),
        "higher_order" if name == "flex_attention_backward" => {
            return Some(Purity::Nondeterministic);
        }
        "higher_order" => {
            let pure = "cond flex_attention while_loop wrap_with_autocast";
            return is_listed(pure, name).then_some(Purity::Pure);
        }
        "aten" | "prims" => {}
        _ => return None,
    }
    let name = out_of_place(name).unwrap_or(name).trim_start_matches("_foreach_");
    let dropout_position = match name {
        "dropout" | "item" | "_local_scalar_dense" => return Some(Purity::Ordered),
        "_scaled_dot_product_flash_attention" | "_scaled_dot_product_flash_attention_for_cpu" => 3,
        "scaled_dot_product_attention" => 4,
        "_scaled_dot_product_efficient_attention" | "_scaled_dot_product_cudnn_attention" => 5,
        // A backward pass replays the dropout of its forward pass from a seed.
        _ if name.starts_with("_scaled_dot_product_") && name.ends_with("_backward") => {
            return Some(Purity::Nondeterministic);
        }
        _ if is_listed(NONDETERMINISTIC, name) => return Some(Purity::Nondeterministic),
        "iota" | "_assert_tensor_metadata" => return Some(Purity::Pure),
        _ => return (is_listed(PURE, name) || is_view(name)).then_some(Purity::Pure),
    };
    Some(if is_zero(dropout_position) { Purity::Pure } else { Purity::Ordered })
}

pub(super) fn weaker(a: Purity, b: Purity) -> Purity {
    if a as u8 > b as u8 { a } else { b }
}
