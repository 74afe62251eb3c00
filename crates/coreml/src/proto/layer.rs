//! The layers of Core ML's first version. They work on blobs of `[channels, height, width]`.

use prost::{Message, Oneof};

use super::Empty;

#[derive(Clone, PartialEq, Message)]
pub(crate) struct Layer {
    #[prost(string, tag = "1")]
    pub(crate) name: String,
    #[prost(string, repeated, tag = "2")]
    pub(crate) inputs: Vec<String>,
    #[prost(string, repeated, tag = "3")]
    pub(crate) outputs: Vec<String>,
    #[prost(
        oneof = "Kind",
        tags = "100, 120, 130, 140, 175, 210, 220, 230, 231, 245, 250, 280, 300, 310, 320"
    )]
    pub(crate) kind: Option<Kind>,
}

/// The kinds of layer. `Concat` joins along the channels. `Permute` counts a sequence axis of size
/// 1 before the blob's three axes.
#[derive(Clone, PartialEq, Oneof)]
pub(crate) enum Kind {
    #[prost(message, tag = "100")]
    Convolution(Convolution),
    #[prost(message, tag = "120")]
    Pooling(Pooling),
    #[prost(message, tag = "130")]
    Activation(Activation),
    #[prost(message, tag = "140")]
    InnerProduct(InnerProduct),
    #[prost(message, tag = "175")]
    Softmax(Empty),
    #[prost(message, tag = "210")]
    Upsample(Sizes),
    #[prost(message, tag = "220")]
    Unary(Unary),
    #[prost(message, tag = "230")]
    Add(Empty),
    #[prost(message, tag = "231")]
    Multiply(Empty),
    #[prost(message, tag = "245")]
    Scale(Constant),
    #[prost(message, tag = "250")]
    Bias(Constant),
    #[prost(message, tag = "280")]
    Reduce(Reduce),
    #[prost(message, tag = "300")]
    Reshape(Sizes),
    #[prost(message, tag = "310")]
    Permute(Sizes),
    #[prost(message, tag = "320")]
    Concat(Empty),
}

#[derive(Clone, PartialEq, Message)]
pub(crate) struct Weights {
    #[prost(float, repeated, tag = "1")]
    pub(crate) values: Vec<f32>,
}

#[derive(Clone, PartialEq, Message)]
pub(crate) struct Sizes {
    #[prost(uint64, repeated, tag = "1")]
    pub(crate) values: Vec<u64>,
}

/// The operand of a scale or bias layer. Its shape is `[1]`, `[channels]`, `[1, height, width]` or
/// the blob's whole shape.
#[derive(Clone, PartialEq, Message)]
pub(crate) struct Constant {
    #[prost(uint64, repeated, tag = "1")]
    pub(crate) shape: Vec<u64>,
    #[prost(message, optional, tag = "2")]
    pub(crate) weights: Option<Weights>,
}

#[derive(Clone, PartialEq, Message)]
pub(crate) struct Convolution {
    #[prost(uint64, tag = "1")]
    pub(crate) outputs: u64,
    #[prost(uint64, tag = "2")]
    pub(crate) inputs_a_group: u64,
    #[prost(uint64, tag = "10")]
    pub(crate) groups: u64,
    #[prost(uint64, repeated, tag = "20")]
    pub(crate) kernel: Vec<u64>,
    #[prost(uint64, repeated, tag = "30")]
    pub(crate) stride: Vec<u64>,
    #[prost(uint64, repeated, tag = "40")]
    pub(crate) dilation: Vec<u64>,
    #[prost(message, optional, tag = "50")]
    pub(crate) padding: Option<Padding>,
    #[prost(bool, tag = "70")]
    pub(crate) has_bias: bool,
    #[prost(message, optional, tag = "90")]
    pub(crate) weights: Option<Weights>,
    #[prost(message, optional, tag = "91")]
    pub(crate) bias: Option<Weights>,
}

#[derive(Clone, PartialEq, Message)]
pub(crate) struct Pooling {
    /// Core ML defines this as an enumeration, in which 0 is max pooling and 1 is average pooling.
    #[prost(bool, tag = "1")]
    pub(crate) is_average: bool,
    #[prost(uint64, repeated, tag = "10")]
    pub(crate) kernel: Vec<u64>,
    #[prost(uint64, repeated, tag = "20")]
    pub(crate) stride: Vec<u64>,
    #[prost(message, optional, tag = "30")]
    pub(crate) padding: Option<Padding>,
    #[prost(bool, tag = "50")]
    pub(crate) excludes_padding: bool,
    #[prost(bool, tag = "60")]
    pub(crate) is_global: bool,
}

#[derive(Clone, PartialEq, Message)]
pub(crate) struct Padding {
    #[prost(message, optional, tag = "1")]
    pub(crate) borders: Option<Borders>,
}

#[derive(Clone, PartialEq, Message)]
pub(crate) struct Borders {
    #[prost(message, repeated, tag = "10")]
    pub(crate) axes: Vec<Border>,
}

#[derive(Clone, PartialEq, Message)]
pub(crate) struct Border {
    #[prost(uint64, tag = "1")]
    pub(crate) before: u64,
    #[prost(uint64, tag = "2")]
    pub(crate) after: u64,
}

/// A fully connected layer, whose weights are `[outputs, inputs]`.
#[derive(Clone, PartialEq, Message)]
pub(crate) struct InnerProduct {
    #[prost(uint64, tag = "1")]
    pub(crate) inputs: u64,
    #[prost(uint64, tag = "2")]
    pub(crate) outputs: u64,
    #[prost(bool, tag = "10")]
    pub(crate) has_bias: bool,
    #[prost(message, optional, tag = "20")]
    pub(crate) weights: Option<Weights>,
    #[prost(message, optional, tag = "21")]
    pub(crate) bias: Option<Weights>,
}

#[derive(Clone, PartialEq, Message)]
pub(crate) struct Activation {
    #[prost(oneof = "Curve", tags = "5, 10, 15, 30, 40, 41")]
    pub(crate) curve: Option<Curve>,
}

/// An activation function. `HardSigmoid` clamps its linear function between 0 and 1.
#[derive(Clone, PartialEq, Oneof)]
pub(crate) enum Curve {
    #[prost(message, tag = "5")]
    Linear(Line),
    #[prost(message, tag = "10")]
    Relu(Empty),
    #[prost(message, tag = "15")]
    LeakyRelu(Line),
    #[prost(message, tag = "30")]
    Tanh(Empty),
    #[prost(message, tag = "40")]
    Sigmoid(Empty),
    #[prost(message, tag = "41")]
    HardSigmoid(Line),
}

#[derive(Clone, PartialEq, Message)]
pub(crate) struct Line {
    #[prost(float, tag = "1")]
    pub(crate) slope: f32,
    #[prost(float, tag = "2")]
    pub(crate) intercept: f32,
}

#[derive(Clone, PartialEq, Message)]
pub(crate) struct Unary {
    /// [`INVERSE`], [`EXP`] or [`THRESHOLD`].
    #[prost(int32, tag = "1")]
    pub(crate) function: i32,
    /// The lower bound of `THRESHOLD`, to which smaller values are raised.
    #[prost(float, tag = "2")]
    pub(crate) least: f32,
    /// What is added before an inverse. A 0 stands for 10⁻⁶.
    #[prost(float, tag = "3")]
    pub(crate) epsilon: f32,
    /// What the input is multiplied by first.
    #[prost(float, tag = "5")]
    pub(crate) scale: f32,
}

pub(crate) const INVERSE: i32 = 2;
pub(crate) const EXP: i32 = 4;
pub(crate) const THRESHOLD: i32 = 7;

#[derive(Clone, PartialEq, Message)]
pub(crate) struct Reduce {
    /// [`SUM`] or [`MAX`].
    #[prost(int32, tag = "1")]
    pub(crate) mode: i32,
    /// The axis to reduce, where 2 stands for the channels.
    #[prost(int32, tag = "3")]
    pub(crate) axis: i32,
}

pub(crate) const SUM: i32 = 0;
pub(crate) const MAX: i32 = 7;
