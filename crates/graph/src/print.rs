//! A graph as text, and as a Graphviz file.

use std::fmt::{self, Display, Write};

use overdub_core::op::{Chain, Fused};

use crate::passes::pattern::number;
use crate::{Graph, Node, Value, control};

fn type_of(value: Value<'_>) -> String {
    format!(
        "{}[{}]",
        value.spec().dtype(),
        listed(value.dims().iter().map(|size| format!("{size:#}")))
    )
}

/// Returns a value's label: the number for a scalar constant, the type for another constant, and
/// otherwise `%index`.
fn name_of(value: Value<'_>) -> String {
    match (number(value), value.constant()) {
        (Some(number), _) => format!("{:?}", number as f32),
        (_, Some(_)) => type_of(value),
        _ => format!("%{}", value.index()),
    }
}

fn listed(items: impl Iterator<Item = String>) -> String {
    Vec::from_iter(items).join(", ")
}

/// An op's name, with those of any that were fused into it.
fn title(node: Node<'_>) -> String {
    let op = node.op();
    if let Some(chain) = op.downcast_ref::<Chain>() {
        return format!("chain[{}]", listed(chain.steps().map(|(step, _)| step.name().to_owned())));
    }
    let Some(epilogue) =
        op.downcast_ref().filter(|op: &&Fused| op.is_compiled()).map(Fused::epilogue)
    else {
        return op.name().to_owned();
    };
    let [bias, residual] = epilogue.terms(&Vec::from_iter(node.inputs()));
    let parts =
        [bias.map(|_| "bias"), residual.map(|_| "add"), epilogue.activation().map(|op| op.name())];
    match listed(parts.into_iter().flatten().map(str::to_owned)) {
        parts if parts.is_empty() => op.name().to_owned(),
        parts => format!("{}[{parts}]", op.name()),
    }
}

impl Graph {
    /// Returns the graph's outputs and state updates, each as its kind, field path and value.
    fn ends(&self) -> impl Iterator<Item = (&'static str, &str, Value<'_>)> {
        let outputs = self.outputs().map(|(path, value)| ("output", path, value));
        outputs.chain(self.updates().map(|(path, value)| ("update", path, value)))
    }

    /// The graph in Graphviz's language, which `dot -Tsvg` draws.
    pub fn to_graphviz(&self) -> String {
        let mut text = String::from("digraph {\n  node [shape=box];\n");
        let mut add =
            |id: &str, label: String, shape: &str, inputs: &mut dyn Iterator<Item = Value<'_>>| {
                let label =
                    label.trim().replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n");
                _ = writeln!(text, "  {id} [label=\"{label}\"{shape}];");
                for value in inputs.filter(|value| value.constant().is_none()) {
                    let from = value
                        .maker()
                        .map_or(format!("v{}", value.index()), |node| format!("n{}", node.index()));
                    _ = writeln!(text, "  {from} -> {id} [label=\" {}\"];", type_of(value));
                }
            };
        let oval = ", shape=oval";
        for (path, value) in self.inputs() {
            add(&format!("v{}", value.index()), format!("input {path}"), oval, &mut [].into_iter());
        }
        for node in self.nodes() {
            let constants =
                listed(node.inputs().filter(|value| value.constant().is_some()).map(name_of));
            let lines = [title(node), constants, node.site().path()];
            let label =
                Vec::from_iter(lines.into_iter().filter(|line| !line.is_empty())).join("\n");
            add(&format!("n{}", node.index()), label, "", &mut node.inputs());
        }
        for (index, (kind, path, value)) in self.ends().enumerate() {
            add(&format!("e{index}"), format!("{kind} {path}"), oval, &mut [value].into_iter());
        }
        text + "}\n"
    }
}

/// With `{:#}`, each line also has the op's settings and its line of the program.
impl Display for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let spaced = |path: &str| if path.is_empty() { String::new() } else { format!(" {path}") };
        for (path, value) in self.inputs() {
            writeln!(f, "{} = input{}: {}", name_of(value), spaced(path), type_of(value))?;
        }
        for guard in self.guards() {
            writeln!(f, "guard {guard}  # {}", guard.location())?;
        }
        for node in self.nodes() {
            let call = format!("{}({})", title(node), listed(node.inputs().map(name_of)));
            match listed(node.outputs().map(name_of)) {
                names if names.is_empty() => write!(f, "{call}")?,
                names => write!(f, "{names} = {call}: {}", listed(node.outputs().map(type_of)))?,
            }
            match (f.alternate(), node.site().path()) {
                (true, path) => writeln!(
                    f,
                    "  #{} {:?} at {}",
                    spaced(&path),
                    node.op(),
                    node.site().location()
                )?,
                (false, path) if path.is_empty() => writeln!(f)?,
                (false, path) => writeln!(f, "  # {path}")?,
            }
            for subgraph in control::subgraphs(node.op()) {
                let graph = subgraph.graph();
                let text = if f.alternate() { format!("{graph:#}") } else { graph.to_string() };
                writeln!(f, "{{")?;
                text.lines().try_for_each(|line| writeln!(f, "  {line}"))?;
                writeln!(f, "}}")?;
            }
        }
        self.ends().try_for_each(|(kind, path, value)| {
            writeln!(f, "{kind}{} = {}", spaced(path), name_of(value))
        })
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Display::fmt(self, f)
    }
}
