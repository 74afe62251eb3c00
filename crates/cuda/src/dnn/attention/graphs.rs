//! The graphs of attention and of its gradient.
//!
//! cuDNN recognises these exact patterns, and runs each as a flash attention that never stores the
//! scores. So the order of the operations matters, even where the mathematics allows another.

use overdub_core::DType;

use super::heads::Heads;
use crate::bindings::cudnn_graph::*;
use crate::dnn::Layout;
use crate::dnn::graph::{Graph, Id, TensorSpec};

const HEAD_AXIS: usize = 1;
const LAST_AXIS: usize = 3;

/// An attention that cuDNN can run.
pub(in crate::dnn) struct Problem {
    pub(super) query: Heads,
    pub(super) key: Heads,
    pub(super) value: Heads,
    pub(super) scale: f32,
    /// Whether query `i` sees only the keys up to `i`.
    pub(super) is_causal: bool,
}

impl Problem {
    /// The layout of the output, which is the query's, so that merging the heads is a view.
    pub(super) fn output(&self) -> Heads {
        self.query.dense_with(self.value.shape[LAST_AXIS])
    }

    /// Describes one `f32` for each query. Before version 9.26, cuDNN ignores any strides but these.
    fn per_query(&self) -> TensorSpec {
        let [batch, heads, queries, _] = self.query.shape;
        TensorSpec::dense(&[batch, heads, queries, 1], Layout::RowMajor, DType::F32)
    }

    fn masked(&self, graph: &mut Graph, scores: Id) -> Id {
        if self.is_causal { graph.lower_triangle(scores, f32::NEG_INFINITY) } else { scores }
    }

    /// Returns the graph from the query, the key and the value, to the output and the log-sum-exp.
    /// The log-sum-exp is the natural one of the scaled scores, as in our own kernels.
    pub(in crate::dnn) fn forward(&self) -> Graph {
        let mut graph = Graph::default();
        let query = graph.input(self.query.spec());
        let key = graph.input(self.key.spec().transposed());
        let value = graph.input(self.value.spec());

        let (products, scale) = (graph.matmul(query, key), graph.scalar(self.scale));
        let scores = graph.pointwise(CUDNN_POINTWISE_MUL, &[products, scale]);
        let scores = self.masked(&mut graph, scores);

        let largest = graph.reduce(CUDNN_REDUCE_TENSOR_MAX, scores, LAST_AXIS, 1);
        let shifted = graph.pointwise(CUDNN_POINTWISE_SUB, &[scores, largest]);
        let exponentials = graph.pointwise(CUDNN_POINTWISE_EXP, &[shifted]);
        let sum = graph.reduce(CUDNN_REDUCE_TENSOR_ADD, exponentials, LAST_AXIS, 1);
        let log_sum = graph.pointwise(CUDNN_POINTWISE_LOG, &[sum]);
        let log_sum_exp = graph.pointwise(CUDNN_POINTWISE_ADD, &[largest, log_sum]);
        let weights = graph.pointwise(CUDNN_POINTWISE_DIV, &[exponentials, sum]);

        let weights = graph.round(weights, self.query.dtype);
        let output = graph.matmul(weights, value);
        graph.output(output, self.output().spec());
        graph.output(log_sum_exp, self.per_query());
        graph
    }

    /// Returns the graph of the gradient.
    ///
    /// Its inputs are the query, the key, the value, the output, the gradient at the output, and the
    /// log-sum-exp. Its outputs are the three gradients, and then two row-major tensors of `f32`s
    /// that cuDNN sums in: one value for each query, and one for each element of the query.
    pub(in crate::dnn) fn backward(
        &self,
        output: &Heads,
        at_output: &Heads,
        gradients: &[Heads],
    ) -> Graph {
        let mut graph = Graph::default();
        let query = graph.input(self.query.spec());
        let key = graph.input(self.key.spec().transposed());
        let value = graph.input(self.value.spec().transposed());
        let (output, at_output) = (graph.input(output.spec()), graph.input(at_output.spec()));
        let (log_sum_exp, scale) = (graph.input(self.per_query()), graph.scalar(self.scale));

        // This is the weighted mean of the gradient at each query's weights. The pattern multiplies
        // it by the chance that dropout keeps a weight.
        let products = graph.pointwise(CUDNN_POINTWISE_MUL, &[at_output, output]);
        let mean = graph.reduce(CUDNN_REDUCE_TENSOR_ADD, products, LAST_AXIS, 1);
        let kept = graph.scalar(1.0);
        let mean = graph.pointwise(CUDNN_POINTWISE_MUL, &[mean, kept]);

        let products = graph.matmul(query, key);
        let scores = graph.pointwise(CUDNN_POINTWISE_MUL, &[products, scale]);
        let log_weights = graph.pointwise(CUDNN_POINTWISE_SUB, &[scores, log_sum_exp]);
        let log_weights = self.masked(&mut graph, log_weights);
        let weights = graph.pointwise(CUDNN_POINTWISE_EXP, &[log_weights]);
        let at_value = self.summed_over_queries(&mut graph, weights, at_output);

        let at_weights = graph.matmul(at_output, value);
        let centred = graph.pointwise(CUDNN_POINTWISE_SUB, &[at_weights, mean]);
        let at_scores = graph.pointwise(CUDNN_POINTWISE_MUL, &[centred, weights]);
        let at_products = graph.pointwise(CUDNN_POINTWISE_MUL, &[at_scores, scale]);
        let at_key = self.summed_over_queries(&mut graph, at_products, query);

        let key = graph.transpose(key);
        let wide_at_query = graph.matmul(at_products, key);
        let at_query = graph.pointwise(CUDNN_POINTWISE_IDENTITY, &[wide_at_query]);

        for (gradient, layout) in [at_query, at_key, at_value].into_iter().zip(gradients) {
            graph.output(gradient, layout.spec());
        }
        graph.output(mean, self.per_query());
        graph.output(
            wide_at_query,
            TensorSpec::dense(&self.query.shape, Layout::RowMajor, DType::F32),
        );
        graph
    }

    /// Returns `pairsᵀ × rows`, summed over the query heads that share a key head. `pairs` has a
    /// value for each query and key, and `rows` has a row for each query.
    fn summed_over_queries(&self, graph: &mut Graph, pairs: Id, rows: Id) -> Id {
        let (dtype, key_heads) = (self.query.dtype, self.key.shape[HEAD_AXIS]);
        let transposed = graph.transpose(pairs);
        let transposed = graph.round(transposed, dtype);
        let by_head = graph.matmul(transposed, rows);
        if graph.shape(by_head)[HEAD_AXIS] == key_heads {
            return by_head;
        }
        let by_head = graph.round(by_head, dtype);
        graph.reduce(CUDNN_REDUCE_TENSOR_ADD, by_head, HEAD_AXIS, key_heads)
    }
}
