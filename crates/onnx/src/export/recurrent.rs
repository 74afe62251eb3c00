//! A recurrent layer as ONNX's `RNN`, `GRU` or `LSTM`.

use overdub_core::{Result, Size};
use overdub_graph::Node;
use overdub_nn::layers::{CellKind, Recurrence};

use super::draft::Draft;
use super::draft::Setting::{Int, Text, Texts};

impl Draft {
    pub(super) fn recurrence(
        &mut self,
        op: Recurrence,
        node: Node<'_>,
        inputs: &[String],
    ) -> Result<Vec<String>> {
        let hidden =
            node.inputs().nth(2).map_or(Size::default(), |weight| weight.dims()[1]).hint() as usize;
        // For each of ONNX's gates, `gates` has its position in our order.
        let (op_type, gates, mut settings): (_, &[usize], _) = match op.kind {
            CellKind::Tanh => ("RNN", &[0], vec![]),
            CellKind::Relu => ("RNN", &[0], vec![("activations", Texts(&["Relu"]))]),
            CellKind::Lstm => ("LSTM", &[0, 3, 1, 2], vec![]),
            CellKind::Gru => ("GRU", &[1, 0, 2], vec![("linear_before_reset", Int(1))]),
        };
        settings.push(("hidden_size", Int(hidden as i64)));
        settings.push(("direction", Text(if op.is_reversed { "reverse" } else { "forward" })));
        let rows = Vec::from_iter(gates.iter().flat_map(|gate| gate * hidden..(gate + 1) * hidden));
        let (rows, first_axis, second_axis) =
            (self.ints(&rows)?, self.ints(&[0])?, self.ints(&[1])?);
        let [input_weight, weight, input_bias, bias] = [1, 2, 3, 4]
            .map(|input| self.add("Gather", &[&inputs[input], &rows], vec![("axis", Int(0))]));
        let biases = self.add("Concat", &[&input_bias, &bias], vec![("axis", Int(0))]);
        // ONNX has an extra axis for the directions, and an input for the sequence lengths after
        // the biases.
        let lifted = [&input_weight, &weight, &biases].into_iter().chain(&inputs[5..]);
        let mut given =
            Vec::from_iter(lifted.map(|name| self.add("Unsqueeze", &[name, &first_axis], vec![])));
        given.insert(3, String::new());
        let given = Vec::from_iter([&inputs[0]].into_iter().chain(&given));
        let results = self.add_with_outputs(op_type, &given, settings, node.outputs().len());
        let directions = [&second_axis, &first_axis, &first_axis];
        Ok(results
            .iter()
            .zip(directions)
            .map(|(y, axis)| self.add("Squeeze", &[y, axis], vec![]))
            .collect())
    }
}
