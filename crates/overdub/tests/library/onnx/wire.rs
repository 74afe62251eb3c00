//! Just enough of the protocol buffer format to write small models by hand.

/// An encoded message.
#[derive(Clone, Default)]
pub(super) struct Message(pub(super) Vec<u8>);

impl Message {
    fn varint(mut self, mut value: u64) -> Self {
        while value >= 0x80 {
            self.0.push(value as u8 | 0x80);
            value >>= 7;
        }
        self.0.push(value as u8);
        self
    }

    pub(super) fn int(self, field: u64, value: i64) -> Self {
        self.varint(field << 3).varint(value as u64)
    }

    pub(super) fn bytes(self, field: u64, bytes: impl AsRef<[u8]>) -> Self {
        let mut message = self.varint(field << 3 | 2).varint(bytes.as_ref().len() as u64);
        message.0.extend(bytes.as_ref());
        message
    }

    /// A node, with an attribute that is an integer.
    pub(super) fn with_int(self, name: &str, value: i64) -> Self {
        self.bytes(5, Self::default().bytes(1, name).int(3, value).int(20, 2).0)
    }

    /// A node, with an attribute that is text.
    pub(super) fn with_text(self, name: &str, text: &str) -> Self {
        self.bytes(5, Self::default().bytes(1, name).bytes(4, text).int(20, 3).0)
    }
}

pub(super) const FLOAT: i64 = 1;
pub(super) const INT64: i64 = 7;

pub(super) fn node(op_type: &str, inputs: &[&str], output: &str) -> Message {
    inputs
        .iter()
        .fold(Message::default(), |node, name| node.bytes(1, name))
        .bytes(2, output)
        .bytes(4, op_type)
}

/// A tensor that has no elements yet.
pub(super) fn stored(name: &str, data_type: i64, dims: &[i64]) -> Message {
    dims.iter()
        .fold(Message::default(), |tensor, &size| tensor.int(1, size))
        .int(2, data_type)
        .bytes(8, name)
}

pub(super) fn external(tensor: Message, entries: &[(&str, &str)]) -> Message {
    let entry = |(key, value): &(&str, &str)| Message::default().bytes(1, key).bytes(2, value).0;
    entries.iter().fold(tensor.int(14, 1), |tensor, pair| tensor.bytes(13, entry(pair)))
}

/// A model from the floats `x`, of any shape, to the floats `y`.
pub(super) fn model(opset: i64, nodes: &[Message], tensors: &[Message]) -> Vec<u8> {
    let new = Message::default;
    let port =
        |name: &str| new().bytes(1, name).bytes(2, new().bytes(1, new().int(1, FLOAT).0).0).0;
    let graph = nodes.iter().fold(new(), |graph, node| graph.bytes(1, &node.0));
    let graph = tensors.iter().fold(graph, |graph, tensor| graph.bytes(5, &tensor.0));
    new()
        .int(1, 8)
        .bytes(7, graph.bytes(11, port("x")).bytes(12, port("y")).0)
        .bytes(8, new().int(2, opset).0)
        .0
}
