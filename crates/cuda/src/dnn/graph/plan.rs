//! Choosing an engine for a graph, and running the plan that cuDNN makes with it.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::ffi::{c_int, c_void};
use std::sync::{Arc, Mutex};

use overdub_core::{Error, ErrorKind, Result, Tensor, ensure};
use overdub_gpu::driver::Offer;

use super::Graph;
use super::backend::{Attribute, Descriptors, Value};
use crate::bindings::cudnn::cudnnHandle_t;
use crate::bindings::cudnn_graph::*;
use crate::bindings::{Handle, call};
use crate::dnn::Dnn;
use crate::dnn::descriptors::Api;
use crate::driver::{Cuda, queue_all};
use crate::lock;

/// The number of the heuristic's suggestions that are considered.
const MAX_SUGGESTIONS: usize = 16;

/// The notes of engines that are never used. The first two lose precision that the caller didn't
/// give up, and the transforms spread a NaN to outputs that don't depend on it.
const INEXACT: [cudnnBackendNumericalNote_t; 4] = [
    CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS,
    CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION,
    CUDNN_NUMERICAL_NOTE_FFT,
    CUDNN_NUMERICAL_NOTE_WINOGRAD,
];

/// Which engines may run a graph. All of them must use tensor cores, so a graph of `f32`s is for a
/// caller that allows TF32.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(in crate::dnn) struct Policy {
    /// Whether an engine may compile its kernel, which it does for each plan.
    pub(in crate::dnn) may_compile: bool,
    pub(in crate::dnn) is_deterministic: bool,
    pub(in crate::dnn) workspace_limit: usize,
}

impl Policy {
    fn admits(self, [numerical, behaviour]: &[Vec<c_int>; 2]) -> bool {
        let races = numerical.contains(&CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC);
        let compiles = behaviour.contains(&CUDNN_BEHAVIOR_NOTE_RUNTIME_COMPILATION);
        numerical.contains(&CUDNN_NUMERICAL_NOTE_TENSOR_CORE)
            && !INEXACT.iter().any(|note| numerical.contains(note))
            && !(races && self.is_deterministic)
            && (self.may_compile || !compiles)
    }
}

/// The attributes that tell each step of planning which GPU it is for.
pub(super) struct Target {
    pub(super) graph: Option<Attribute<'static>>,
    pub(super) heuristic: Option<Attribute<'static>>,
    pub(super) plan: Attribute<'static>,
}

impl Target {
    fn of(dnn: cudnnHandle_t) -> Self {
        Self {
            graph: Some((CUDNN_ATTR_OPERATIONGRAPH_HANDLE, Value::Library(dnn))),
            heuristic: None,
            plan: (CUDNN_ATTR_EXECUTION_PLAN_HANDLE, Value::Library(dnn)),
        }
    }
}

/// A graph that is ready to run.
pub(in crate::dnn) struct Plan {
    descriptors: Descriptors,
    handle: Handle,
    workspace_bytes: usize,
    /// The ids of the outputs, the inputs and the scalars, in that order.
    ids: Vec<i64>,
    scalars: Vec<f32>,
}

impl Plan {
    /// Plans with the first engine that cuDNN suggests, that the policy admits, and that works.
    ///
    /// cuDNN's list of fallback engines isn't asked for. It promises nothing of their speed, and our
    /// own kernels are there.
    pub(super) fn new(api: Api, target: &Target, graph: &Graph, policy: Policy) -> Result<Self> {
        let mut descriptors = Descriptors::new(api);
        let mut failure = Error::new(ErrorKind::Unsupported, "cuDNN has no engine for it");
        for configuration in suggestions(&mut descriptors, target, graph)? {
            match plan_with(&mut descriptors, target, configuration, policy) {
                Ok(Some((handle, workspace_bytes))) => {
                    let (scalar_ids, scalars): (Vec<_>, Vec<_>) =
                        graph.scalars.iter().map(|&(id, bits)| (id, f32::from_bits(bits))).unzip();
                    let ids = graph.outputs.iter().chain(&graph.inputs).chain(&scalar_ids);
                    let ids = ids.map(|id| id.0 as i64).collect();
                    return Ok(Self { descriptors, handle, workspace_bytes, ids, scalars });
                }
                Ok(None) => {}
                Err(error) => failure = error,
            }
        }
        Err(failure)
    }

    /// Queues the graph.
    ///
    /// # Safety
    /// The tensors must be as the graph describes its outputs and inputs, and be aligned.
    pub(in crate::dnn) unsafe fn queue(
        self: Arc<Self>,
        dnn: &Arc<Dnn>,
        offer: &Offer<'_, Cuda>,
        outputs: &[Tensor],
        inputs: &[Tensor],
    ) -> Result<()> {
        let (dnn, workspace) = (Arc::clone(dnn), offer.workspace(self.workspace_bytes)?);
        let writes = Vec::from_iter([&workspace].into_iter().chain(outputs));
        queue_all(offer, &writes, &Vec::from_iter(inputs), move |writes, inputs| {
            let (workspace, outputs) = writes.split_at(1);
            let scalars = self.scalars.iter().map(|x| std::ptr::from_ref(x).cast_mut().cast());
            let addresses: Vec<*mut c_void> =
                outputs.iter().chain(inputs).copied().chain(scalars).collect();
            let (api, mut descriptors) = (dnn.api, Descriptors::new(self.descriptors.api));
            let pack = descriptors.add(
                CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR,
                &[
                    (CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, Value::Integers(&self.ids)),
                    (CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, Value::Addresses(&addresses)),
                    (CUDNN_ATTR_VARIANT_PACK_WORKSPACE, Value::Addresses(workspace)),
                ],
            )?;
            // SAFETY: The caller vouches for the tensors, and the scalars are only read.
            dnn.with_handle(|dnn| unsafe {
                call!(api, cudnnBackendExecute(dnn, self.handle, pack))
            })
        })
    }
}

/// Returns the engine configurations that cuDNN's heuristic suggests, from the one that it expects
/// to be fastest.
fn suggestions(
    descriptors: &mut Descriptors,
    target: &Target,
    graph: &Graph,
) -> Result<Vec<Handle>> {
    let operations = graph.lower(descriptors)?;
    let mut attributes = vec![(CUDNN_ATTR_OPERATIONGRAPH_OPS, Value::Descriptors(&operations))];
    attributes.extend(target.graph);
    let graph = descriptors.add(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR, &attributes)?;

    let mut attributes = vec![
        (CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, Value::Descriptor(graph)),
        (CUDNN_ATTR_ENGINEHEUR_MODE, Value::Enum(CUDNN_TYPE_HEUR_MODE, CUDNN_HEUR_MODE_A)),
    ];
    attributes.extend(target.heuristic);
    let heuristic = descriptors.add(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR, &attributes)?;
    let (name, kind) = (CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_BACKEND_ENGINECFG_DESCRIPTOR);
    descriptors.children(heuristic, name, kind, MAX_SUGGESTIONS)
}

/// Returns an execution plan with the bytes of its workspace, or `None` if the policy rules the
/// configuration out.
fn plan_with(
    descriptors: &mut Descriptors,
    target: &Target,
    configuration: Handle,
    policy: Policy,
) -> Result<Option<(Handle, usize)>> {
    let (name, kind) = (CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_BACKEND_ENGINE_DESCRIPTOR);
    let [engine] = descriptors.children(configuration, name, kind, 1)?[..] else { return Ok(None) };
    if !policy.admits(&descriptors.notes(engine)?) {
        return Ok(None);
    }
    let configuration = (CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, Value::Descriptor(configuration));
    let plan =
        descriptors.add(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR, &[target.plan, configuration])?;
    let bytes = descriptors.size(plan, CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE)?;
    Ok((bytes <= policy.workspace_limit).then_some((plan, bytes)))
}

/// A plan, or the reason why there is none.
type Outcome = Result<Arc<Plan>, String>;

/// A cache of plans. None is ever dropped, since a CUDA graph may hold its kernels.
pub(in crate::dnn) struct Plans {
    known: Mutex<HashMap<(Graph, Policy), Outcome>>,
    /// The most graphs that are planned. Later ones are declined.
    capacity: usize,
}

impl Plans {
    pub(in crate::dnn) fn with_capacity(capacity: usize) -> Self {
        Self { known: Mutex::default(), capacity }
    }

    /// Returns the plan for a graph, or an `Unsupported` error.
    pub(in crate::dnn) fn get(&self, dnn: &Dnn, graph: Graph, policy: Policy) -> Result<Arc<Plan>> {
        let (mut known, key) = (lock(&self.known), (graph, policy));
        let outcome = match known.get(&key) {
            Some(outcome) => outcome.clone(),
            None => {
                let capacity = self.capacity;
                ensure!(known.len() < capacity, Unsupported, "{capacity} other shapes came first");
                let plan = dnn
                    .with_handle(|handle| Plan::new(dnn.api, &Target::of(handle), &key.0, policy));
                let outcome =
                    plan.map(Arc::new).map_err(|error| error.without_location().to_string());
                known.insert(key, outcome.clone());
                outcome
            }
        };
        outcome.map_err(|reason| Error::new(ErrorKind::Unsupported, reason))
    }
}
