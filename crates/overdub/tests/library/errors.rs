//! Bad input is an error that names the op, the sizes and the caller's line.

use overdub::ErrorKind::{DType as Type, Device as Place, Index, Invalid, OutOfMemory};
use overdub::ops::{self, Attend, Conv, Outside, Padding, Pool, Resize};
use overdub::{loss, nn, optim, random};

use crate::*;

/// Checks that an expression fails with this kind, at this line, with a message that starts so.
macro_rules! refused {
    ($result:expr, $kind:expr, $start:expr) => {{
        let error = $result.map(drop).unwrap_err();
        assert_eq!(error.kind(), $kind, "{error}");
        assert!(error.to_string().starts_with($start), "{error}");
        let at = error.location().unwrap();
        assert!(at.file() == file!() && (line!()..line!() + 3).contains(&at.line()), "{error}");
    }};
}

#[test]
fn wrong_shapes_and_axes_are_refused() {
    let (x, v) = (ones([2, 3]), ones([4]));
    refused!(&x + &v, Invalid, "add of f32[2, 3], f32[4]: [2, 3] and [4] don't broadcast");
    refused!(x.exp() * &v, Invalid, "mul of f32[2, 3], f32[4]");
    refused!(x.matmul(&v), Invalid, "matmul of f32[2, 3], f32[4]: the inner sizes 3 and 4");
    refused!(x.reshape([7]), Invalid, "reshape of f32[2, 3]: [7] needs 7 elements, not 6");
    refused!(x.broadcast_to([3]), Invalid, "broadcast_to of f32[2, 3]");
    refused!(x.permute([0]), Invalid, "permute of f32[2, 3]");
    refused!(x.squeeze(0), Invalid, "squeeze of f32[2, 3]");
    refused!(x.slice(1, 2..4), Invalid, "slice of f32[2, 3]: 2..4 isn't within 0..3");
    refused!(x.slice_by(1, .., 0), Invalid, "slice of f32[2, 3]");
    refused!(x.sum(2), Invalid, "sum of f32[2, 3]: there is no axis 2");
    refused!(x.mean([1, -1]), Invalid, "mean of f32[2, 3]: axis 1 is named twice");
    refused!(x.softmax(-3), Invalid, "softmax of f32[2, 3]");
    refused!(ones([0]).max(0), Invalid, "max of f32[0]: axis 0 is empty");
    refused!(x.item::<f32>(), Invalid, "item of f32[2, 3]");
    refused!(Tensor::from_vec(vec![1.0; 5], [2, 3]), Invalid, "tensor: the shape [2, 3] needs 6");
    refused!(ops::conv(&x, &x, &Conv::new()), Invalid, "conv of f32[2, 3], f32[2, 3]");
    refused!(
        ops::conv_transpose(&ones([1, 1, 2]), &ones([1, 1, 2]), &Conv::new(), 1),
        Invalid,
        "conv_transpose"
    );
    refused!(ops::max_pool(&v, &Pool::new(2)), Invalid, "max_pool of f32[4]");
    refused!(grad(&x, |x| x.exp()), Invalid, "grad of f32[2, 3]");
}

#[test]
fn wrong_types_devices_and_parameters_are_refused() -> Result<()> {
    let (mut x, indices) = (ones([2]), Tensor::arange(3)?);
    let (far, gradient) = (x.to(&toy_backend::device())?, x.clone());
    refused!(&x + x.cast(DType::F64), Type, "add of f32[2], f64[2]: expected f32 but found f64");
    refused!(&indices * 1.5, Type, "full: i64 can't hold 1.5");
    refused!(&indices / 2, Type, "div of i64[3], i64[]");
    refused!(indices.exp(), Type, "exp of i64[3]");
    refused!(indices.to_vec::<f32>(), Type, "to_vec of i64[3]");
    refused!(indices.item::<i64>(), Invalid, "item of i64[3]");
    refused!(x.gather(0, &x), Type, "gather of f32[2]");
    refused!(x.index_select(0, &indices), Index, "gather of f32[2], i64[3]: index 2 is out of");
    refused!(&x - &far, Place, "sub of f32[2], f32[2]: the inputs are on both cpu and toy");
    refused!(ops::dropout(&x, 1.5), Invalid, "dropout of f32[2]");
    refused!(random::uniform([2], DType::I32), Type, "uniform");
    refused!(nn::Conv2d::new(3, 4, 3, Conv::new().groups(2)), Invalid, "Conv2d: 2 groups");
    refused!(optim::Sgd::new(f64::NAN).step(&mut x, &gradient), Invalid, "step: the learning rate");
    refused!(optim::Sgd::new(0.1).step(&mut x, &ones([1])), Invalid, "step of f32[2]");
    assert_eq!(overdub::device("tpu:0").unwrap_err().kind(), Place);
    assert_eq!(overdub::device("cpu")?, Device::cpu());
    Ok(())
}

#[test]
fn functions_layers_and_losses_refuse_by_their_own_name() -> Result<()> {
    let (x, image, classes) = (ones([2, 3]), ones([1, 4, 3, 3]), Tensor::arange(2)?);
    refused!(ops::concat([&x, &image], 0), Invalid, "concat of f32[2, 3], f32[1, 4, 3, 3]");
    refused!(ops::stack(Vec::<Tensor>::new(), 0), Invalid, "stack: there is nothing");
    refused!(x.split(1, [1, 1]), Invalid, "split of f32[2, 3]: the sizes [1, 1] don't add up to 3");
    refused!(x.glu(1), Invalid, "glu of f32[2, 3]: 3 doesn't divide");
    refused!(x.with_slice(0, 1..3, 0), Invalid, "with_slice of f32[2, 3]");
    refused!(x.top_k(1, 4), Invalid, "top_k of f32[2, 3]");
    refused!(x.clamp(1, 0), Invalid, "clamp of f32[2, 3]");
    refused!(x.celu(0.0), Invalid, "celu of f32[2, 3]");
    refused!(x.repeat(0, usize::MAX), Invalid, "repeat of f32[2, 3]");
    refused!(classes.one_hot(1, DType::F32), Index, "one_hot of i64[2]");
    refused!(ops::pad(&x, [[3, 0]], Padding::Reflect), Invalid, "pad of f32[2, 3]");
    refused!(ops::pad(&x, [[usize::MAX, 1]], Padding::Replicate), Invalid, "pad of");
    refused!(ops::resize(&image, 0, Resize::linear()), Invalid, "resize of");
    refused!(ops::adaptive_avg_pool(&image, usize::MAX), Invalid, "adaptive_avg_pool of");
    refused!(ops::pixel_shuffle(&image, 3), Invalid, "pixel_shuffle of");
    refused!(ops::fold(&ones([1, 5, 4]), [3, 3], 2, &Conv::new()), Invalid, "fold of");
    refused!(ops::grid_sample(&image, &image, Resize::linear(), Outside::Zeros), Invalid, "grid");
    refused!(ops::group_norm(&image, 3, None, 0.1), Invalid, "group_norm of");
    refused!(ops::attention(&x, &x, &x, Some(&x), &Attend::new()), Invalid, "attention of");
    for equation in ["ij,jk", "ij,ij->ii", "ij,ij->z", "i,ij", "ij", "i.j,ij", "ij,ij->i->j"] {
        refused!(ops::einsum(equation, [&x, &x]), Invalid, "einsum of f32[2, 3], f32[2, 3]");
    }
    refused!(jvp(&x, &image, |x| x.exp()), Invalid, "jvp: the tensor must be f32[2, 3]");
    refused!(overdub::vjp(&x, |x| x.exp())?.1.apply(&image), Invalid, "vjp: the tensor");
    refused!(loss::mse(&ones([3, 1]), &ones([3])), Invalid, "mse of f32[3, 1], f32[3]");
    refused!(loss::CrossEntropy::new().of(&x, &(&classes * 3)?), Index, "cross_entropy of");
    refused!(loss::ctc(&ones([1, 2, 3]), &[2], &[[0]], 0), Index, "ctc of");
    refused!(nn::MultiHeadAttention::new(8, 3), Invalid, "MultiHeadAttention: 3 heads");
    refused!(nn::Embedding::new(1, 2)?.forward(&classes), Index, "embedding of i64[2]");
    refused!(nn::Lstm::new(3, 2, nn::Recurrent::new())?.forward(&x), Invalid, "Lstm of f32[2, 3]");
    refused!(nn::GruCell::new(3, 2)?.step(&x, Some(&ones([1, 2]))), Invalid, "GruCell of");
    refused!(
        nn::Skip::sum(nn::Linear::new(3, 1)?).forward(&x),
        Invalid,
        "sum of f32[2, 3], f32[2, 1]"
    );
    let mut misspelt = optim::Sgd::new(0.1).group("wieght", optim::Group::new());
    refused!(
        misspelt.step(&mut x.clone(), &x),
        Invalid,
        "step: no parameter's path matches `wieght`"
    );
    Ok(())
}

#[test]
fn sizes_that_overflow_or_exceed_memory_are_refused() {
    refused!(Tensor::zeros([usize::MAX, 2], DType::U8), Invalid, "full: the sizes");
    refused!(Tensor::zeros([0, usize::MAX, 2], DType::U8), Invalid, "full: the sizes");
    refused!(ones([1 << 40, 1]) + ones([1 << 40]), Invalid, "add of");
    refused!(ones([1 << 57]).exp(), OutOfMemory, "exp of f32[144115188075855872]: could not");
    refused!(ones([1 << 57]).to_vec::<f32>(), OutOfMemory, "to_vec");
    refused!(ones([1 << 56, 1, 1]).matmul(&ones([1, 1, 1])), OutOfMemory, "matmul");
    refused!(Tensor::arange(1usize << 57), OutOfMemory, "arange");
    refused!(nn::Linear::new(1 << 30, 1 << 27), OutOfMemory, "uniform");
}

#[derive(Clone, Adapt)]
struct Broken;

impl Layer for Broken {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        x.sum(9)
    }
}
const BROKEN_LINE: u32 = line!() - 3;

#[test]
fn a_layers_error_has_its_path_and_the_nearest_line_of_the_program() -> Result<()> {
    let (x, linear) = (ones([2, 3]), nn::Linear::new(4, 1)?);
    refused!(linear.forward(&x), Invalid, "linear of f32[2, 3], f32[1, 4]");
    let nested =
        nn::Sequential::new().then(nn::Relu).then(nn::Sequential::new().then(Frozen::new(linear)));
    refused!(nested.forward(&x), Invalid, "linear of f32[2, 3], f32[1, 4]");
    assert!(nested.forward(&x).unwrap_err().to_string().contains(", in 1.0, at "));
    let error = nn::Sequential::new().then(Broken).forward(&x).unwrap_err();
    assert_eq!(error.location().unwrap().line(), BROKEN_LINE);
    Ok(())
}
