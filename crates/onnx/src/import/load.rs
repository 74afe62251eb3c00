//! Turning a file into a program, and finding everything that stands in the way.

use std::collections::{BTreeSet, HashMap};
use std::io::Seek;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};

use overdub_core::{Result, Tensor, ensure};

use super::external::Store;
use super::port::Port;
use super::program::{Node, Program, Weight};
use crate::operators::{self, NEWEST_OPSET, Setup, canonical_domain};
use crate::{checksum, malformed, proto, tensor};

/// The most that a protocol buffer can hold.
const MAX_BYTES: u64 = 1 << 31;
/// The most faults that an error lists.
const SHOWN: usize = 100;

pub(super) fn load(path: &Path) -> Result<(Program, Vec<Tensor>)> {
    let model = decode(path)?;
    let opset_of = |domain: &str| {
        let is_for =
            |opset: &&proto::Opset| canonical_domain(opset.domain()) == canonical_domain(domain);
        model.opsets.iter().find(is_for).map(|opset| opset.version)
    };
    let graph = model.graph.filter(|graph| !graph.outputs.is_empty() && !model.opsets.is_empty());
    let graph =
        graph.ok_or_else(|| malformed("it isn't a whole ONNX model; copy or export it again"))?;

    let names = Names::of(&graph)?;
    let (mut store, mut faults) = (Store::beside(path)?, BTreeSet::new());
    faults.extend(
        opset_of("")
            .filter(|&opset| opset > NEWEST_OPSET)
            .map(|opset| format!("opset {opset} (the newest known is {NEWEST_OPSET})")),
    );
    faults
        .extend((!graph.sparse_initializers.is_empty()).then(|| "sparse initialisers".to_owned()));
    let mut constants = vec![None; names.count()];
    for stored in &graph.initializers {
        match tensor::dtype(stored.data_type) {
            Ok(_) => {
                let read = store
                    .read(stored)
                    .map_err(|error| error.in_part(format_args!("the tensor `{}`", stored.name)));
                constants[names.find(&stored.name)?] = Some(read?);
            }
            Err(fault) => _ = faults.insert(fault),
        }
    }
    let mut ports = |infos: &[proto::ValueInfo], first: usize| {
        let values = infos.iter().map(|info| names.find(&info.name)).collect::<Result<Vec<_>>>()?;
        let ports = infos
            .iter()
            .zip(values)
            .filter(|&(_, value)| value >= first)
            .map(|(info, value)| Port::new(info, value));
        Result::<_>::Ok(Vec::from_iter(
            ports.filter_map(|port| port.map_err(|fault| faults.insert(fault)).ok()),
        ))
    };
    // Old files list their initialisers among the inputs.
    let (inputs, outputs) =
        (ports(&graph.inputs, graph.initializers.len())?, ports(&graph.outputs, 0)?);

    let mut nodes = Vec::new();
    for index in names.order(&graph)? {
        let node = &graph.nodes[index];
        let (inputs, outputs) = (names.find_all(&node.inputs)?, names.find_all(&node.outputs)?);
        let opset = opset_of(&node.domain).unwrap_or(0);
        let Some(operator) = operators::find(&node.domain, &node.op_type, opset) else {
            let dot = if node.domain.is_empty() { "" } else { "." };
            faults.insert(format!("the operator {}{dot}{}", node.domain, node.op_type));
            continue;
        };
        let mut read = |stored: &proto::Tensor| store.read(stored);
        let kernel = Setup::new(node, opset, &mut read, &mut faults).build(operator);
        let name = if node.name.is_empty() { format!("node {index}") } else { node.name.clone() };
        nodes.push(Node { name, operator, kernel, inputs, outputs, last_reads: Vec::new() });
    }
    let more = faults.len().checked_sub(SHOWN + 1).map(|more| format!("and {} more", more + 1));
    let faults = Vec::from_iter(faults.into_iter().take(SHOWN).chain(more)).join("; ");
    ensure!(
        faults.is_empty(),
        Unsupported,
        "it has what isn't supported: {faults}. Export it without that"
    );

    note_last_reads(&mut nodes, &outputs, constants.len());
    let is_setting = settings(&nodes, &constants);
    let (mut weights, mut tensors) = (Vec::new(), Vec::new());
    for (value, stored) in graph.initializers.iter().enumerate() {
        let is_weight = |x: &mut Tensor| x.dtype().is_float() && x.rank() > 0 && !is_setting[value];
        if let Some(tensor) = constants[value].take_if(is_weight) {
            weights.push(Weight { name: stored.name.clone(), value, dtype: tensor.dtype() });
            tensors.push(tensor);
        }
    }
    static NEXT: AtomicU64 = AtomicU64::new(0);
    let notes = model.metadata.into_iter().map(|entry| (entry.key, entry.value)).collect();
    let serial = NEXT.fetch_add(1, Ordering::Relaxed);
    let files = store.into_files().chain([path.to_owned()]).collect();
    Ok((Program { serial, files, inputs, outputs, notes, weights, constants, nodes }, tensors))
}

fn decode(path: &Path) -> Result<proto::Model> {
    let about = path.metadata()?;
    ensure!(about.is_file(), Io, "it isn't a plain file");
    ensure!(about.len() <= MAX_BYTES, Format, "it is over 2 GiB, which no ONNX file can be");
    let mut file = std::fs::File::open(path)?;
    checksum::verify(checksum::SEAL, &file)?;
    file.rewind()?;
    crate::stream::decode(file, about.len() as usize)?.map_err(|error| {
        malformed(format!(
            "it is cut short, or isn't an ONNX model ({error}); copy or export it again"
        ))
    })
}

/// A number for each value, of which the initialisers' come first, and the node that makes it.
struct Names<'a>(HashMap<&'a str, (usize, Option<usize>)>);

impl<'a> Names<'a> {
    fn of(graph: &'a proto::Graph) -> Result<Self> {
        let mut names = HashMap::new();
        let stored = BTreeSet::from_iter(graph.initializers.iter().map(|tensor| &tensor.name));
        let inputs =
            graph.inputs.iter().map(|input| &input.name).filter(|name| !stored.contains(name));
        let given = graph
            .initializers
            .iter()
            .map(|tensor| &tensor.name)
            .chain(inputs)
            .map(|name| (name, None));
        let made = graph.nodes.iter().enumerate().flat_map(|(index, node)| {
            node.outputs.iter().filter(|name| !name.is_empty()).map(move |name| (name, Some(index)))
        });
        for (value, (name, maker)) in given.chain(made).enumerate() {
            ensure!(
                names.insert(name.as_str(), (value, maker)).is_none(),
                Format,
                "it defines `{name}` twice"
            );
        }
        Ok(Self(names))
    }

    fn count(&self) -> usize {
        self.0.len()
    }

    fn find(&self, name: &str) -> Result<usize> {
        let value = self.0.get(name).map(|&(value, _)| value);
        value.ok_or_else(|| malformed(format!("it uses `{name}`, which nothing defines")))
    }

    fn find_all(&self, names: &[String]) -> Result<Vec<Option<usize>>> {
        names.iter().map(|name| (!name.is_empty()).then(|| self.find(name)).transpose()).collect()
    }

    /// The nodes, each after those that it reads, and otherwise as the file has them.
    fn order(&self, graph: &proto::Graph) -> Result<Vec<usize>> {
        let (mut waiting, mut readers) =
            (vec![0; graph.nodes.len()], vec![Vec::new(); graph.nodes.len()]);
        for (index, node) in graph.nodes.iter().enumerate() {
            for maker in node.inputs.iter().filter_map(|name| self.0.get(name.as_str())?.1) {
                waiting[index] += 1;
                readers[maker].push(index);
            }
        }
        let (mut ready, mut order) = (
            BTreeSet::from_iter((0..waiting.len()).filter(|&node| waiting[node] == 0)),
            Vec::new(),
        );
        while let Some(node) = ready.pop_first() {
            order.push(node);
            for &reader in &readers[node] {
                waiting[reader] -= 1;
                ready.extend((waiting[reader] == 0).then_some(reader));
            }
        }
        match waiting.iter().position(|&count| count > 0).map(|stuck| &graph.nodes[stuck]) {
            Some(stuck) => Err(malformed(format!(
                "its nodes form a cycle, at or before the {} that makes {:?}",
                stuck.op_type, stuck.outputs
            ))),
            None => Ok(order),
        }
    }
}

fn note_last_reads(nodes: &mut [Node], outputs: &[Port], values: usize) {
    let mut is_needed = vec![false; values];
    outputs.iter().for_each(|port| is_needed[port.value] = true);
    for node in nodes.iter_mut().rev() {
        let used = node.outputs.iter().chain(&node.inputs).flatten().copied();
        node.last_reads =
            used.filter(|&value| !std::mem::replace(&mut is_needed[value], true)).collect();
    }
}

/// For each value, whether a setting is worked out from it. Such an initialiser isn't trained.
fn settings(nodes: &[Node], constants: &[Option<Tensor>]) -> Vec<bool> {
    let mut could_be_known = Vec::from_iter(constants.iter().map(Option::is_some));
    for node in nodes {
        let could = node.operator.reads_only_sizes
            || node.inputs.iter().flatten().all(|&x| could_be_known[x]);
        node.outputs.iter().flatten().for_each(|&value| could_be_known[value] = could);
    }
    let mut is_setting = vec![false; constants.len()];
    for node in nodes.iter().rev().filter(|node| !node.operator.reads_only_sizes) {
        let makes_one = node.outputs.iter().flatten().any(|&value| is_setting[value]);
        for (position, value) in node.inputs.iter().enumerate() {
            let is_one = makes_one || position >= node.operator.first_setting;
            value.inspect(|&value| is_setting[value] |= is_one && could_be_known[value]);
        }
    }
    is_setting
}
