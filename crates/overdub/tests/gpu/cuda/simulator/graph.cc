// libcudnn's graph API: its descriptors, its engines, and running a plan.
//
// For a convolution it suggests, in order, engines that we must refuse, one that races, one that is
// precompiled and one that compiles. Attention has only the last. SIMULATED_ENGINES=none leaves
// none.
#include "graph.h"

#include <dlfcn.h>

namespace {
struct Engine {
  const char* name;
  std::vector<int64_t> notes;
  bool compiles;
  int64_t workspace;
};

#define NOTE(name) CUDNN_NUMERICAL_NOTE_##name
enum { WINOGRAD, CONVERTING, GENERIC, RACING, PRECOMPILED, COMPILED };
const Engine ENGINES[] = {
    {"winograd", {NOTE(TENSOR_CORE), NOTE(WINOGRAD)}, false, 0},
    {"converting", {NOTE(TENSOR_CORE), NOTE(DOWN_CONVERT_INPUTS)}, false, 0},
    {"generic", {}, false, 0},
    {"racing", {NOTE(TENSOR_CORE), NOTE(NONDETERMINISTIC)}, false, 1 << 12},
    {"precompiled", {NOTE(TENSOR_CORE)}, false, 0},
    {"compiled", {NOTE(TENSOR_CORE)}, true, 1 << 8},
};

const Engine& engine_of(const Descriptor& descriptor) {
  return ENGINES[descriptor.one(CUDNN_ATTR_ENGINE_GLOBAL_INDEX)];
}

// The size of one value of an attribute.
size_t value_bytes(cudnnBackendAttributeType_t type) {
  bool is_wide = type == CUDNN_TYPE_INT64 || type == CUDNN_TYPE_VOID_PTR ||
                 type == CUDNN_TYPE_HANDLE || type == CUDNN_TYPE_BACKEND_DESCRIPTOR;
  return is_wide ? 8 : type == CUDNN_TYPE_BOOLEAN ? 1 : 4;
}

// Whether it is a bare convolution, or one followed by any residual, a bias and any ReLU.
bool is_precompiled(const std::vector<Operation>& operations) {
  std::string pattern;
  for (size_t i = 1; i < operations.size(); i++) {
    auto& operation = operations[i];
    bool is_bias = operation.inputs.back().len() == size_t(operation.result.shape[1]);
    pattern += operation.mode == CUDNN_POINTWISE_RELU_FWD ? "r"
               : operation.mode != CUDNN_POINTWISE_ADD    ? "?"
               : is_bias                                  ? "b"
                                                          : "+";
  }
  bool has_them = dlopen("libcudnn_engines_precompiled.so.9", RTLD_NOW | RTLD_NOLOAD);
  return has_them && (pattern == "" || pattern == "b" || pattern == "br" || pattern == "+b" ||
                      pattern == "+br");
}

std::vector<int> suggestions(const std::vector<Operation>& operations) {
  if (setting("ENGINES") == "none") return {};
  if (operations[0].is_convolution() && is_precompiled(operations))
    return {WINOGRAD, CONVERTING, GENERIC, RACING, PRECOMPILED, COMPILED};
  return {COMPILED};
}

// Attention's engines check none of this, and give wrong results without it.
void require_attention_layout(const Value& x, bool is_gradient, int keys) {
  if (x.type == Number::F32) {
    int stride = 1;
    for (int axis = 4; axis--; stride *= x.shape[axis])
      require(x.strides[axis] == stride, "attention's statistics and sums are row-major");
    return;
  }
  int features = x.strides[3] == 1 ? 3 : 2;
  require(x.strides[features] == 1 && x.shape[features] % 8 == 0, "features come in vectors");
  for (int axis = 0; axis < 4; axis++)
    require(axis == features || x.strides[axis] % 8 == 0, "each row of features is aligned");
  require(!is_gradient || keys % 128 == 0 || own_version >= 915, "old gradients get whole tiles");
}
}  // namespace

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t kind,
                                           cudnnBackendDescriptor_t* descriptor) {
  require(own_version >= 900, "only cuDNN 9's graph API is simulated");
  return *descriptor = new Descriptor{kind}, DONE;
}

cudnnStatus_t cudnnBackendDestroyDescriptor(cudnnBackendDescriptor_t descriptor) {
  return delete (Descriptor*)descriptor, DONE;
}

cudnnStatus_t cudnnBackendSetAttribute(cudnnBackendDescriptor_t handle,
                                       cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t count,
                                       const void* values) {
  auto& descriptor = *(Descriptor*)handle;
  require(!descriptor.is_final, "a finalised descriptor isn't changed");
  auto& all = descriptor.attributes[name] = std::vector<int64_t>(count);
  for (int64_t i = 0; i < count; i++) {
    memcpy(&all[i], (const char*)values + i * value_bytes(type), value_bytes(type));
    if (type == CUDNN_TYPE_BACKEND_DESCRIPTOR)
      require(((Descriptor*)all[i])->is_final, "a descriptor is finalised before it is used");
  }
  return DONE;
}

cudnnStatus_t cudnnBackendFinalize(cudnnBackendDescriptor_t handle) {
  auto& descriptor = *(Descriptor*)handle;
  if (descriptor.kind == CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR) operations_of(descriptor);
  if (descriptor.kind == CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR) {
    require(descriptor.has(CUDNN_ATTR_EXECUTION_PLAN_HANDLE), "a plan is for a GPU");
    auto& engine = engine_of(descriptor.child(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG));
    if (!called("plan", engine.name)) return DECLINED;
    descriptor.attributes[CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE] = {engine.workspace};
  }
  return descriptor.is_final = true, DONE;
}

// An engine and its configuration both hold the engine's index and its graph.
cudnnStatus_t cudnnBackendGetAttribute(const cudnnBackendDescriptor_t handle,
                                       cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t room,
                                       int64_t* count, void* values) {
  auto& descriptor = *(const Descriptor*)handle;
  require(descriptor.is_final, "a descriptor is finalised before it is read");
  auto fill = [&](int64_t i, cudnnBackendDescriptorType_t kind, int64_t engine, int64_t graph) {
    auto& blank = *((Descriptor**)values)[i];
    require(type == CUDNN_TYPE_BACKEND_DESCRIPTOR && blank.kind == kind, "a blank is of its kind");
    blank = {
        kind,
        {{CUDNN_ATTR_ENGINE_GLOBAL_INDEX, {engine}}, {CUDNN_ATTR_ENGINE_OPERATION_GRAPH, {graph}}},
        true};
  };
  if (name == CUDNN_ATTR_ENGINEHEUR_RESULTS) {
    auto& graph = descriptor.child(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH);
    auto engines = suggestions(operations_of(graph));
    for (*count = 0; *count < std::min<int64_t>(room, engines.size()); ++*count)
      fill(*count, CUDNN_BACKEND_ENGINECFG_DESCRIPTOR, engines[*count], int64_t(&graph));
    return DONE;
  }
  if (name == CUDNN_ATTR_ENGINECFG_ENGINE) {
    fill(0, CUDNN_BACKEND_ENGINE_DESCRIPTOR, descriptor.one(CUDNN_ATTR_ENGINE_GLOBAL_INDEX),
         descriptor.one(CUDNN_ATTR_ENGINE_OPERATION_GRAPH));
    return *count = 1, DONE;
  }
  std::vector<int64_t> all;
  if (name == CUDNN_ATTR_ENGINE_NUMERICAL_NOTE)
    all = engine_of(descriptor).notes;
  else if (name == CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE)
    all.assign(engine_of(descriptor).compiles, CUDNN_BEHAVIOR_NOTE_RUNTIME_COMPILATION);
  else
    all = descriptor.all(name);
  for (*count = 0; *count < std::min<int64_t>(room, all.size()); ++*count)
    memcpy((char*)values + *count * value_bytes(type), &all[*count], value_bytes(type));
  return DONE;
}

cudnnStatus_t cudnnBackendExecute(cudnnHandle_t handle, cudnnBackendDescriptor_t plan_handle,
                                  cudnnBackendDescriptor_t pack_handle) {
  auto &plan = *(const Descriptor*)plan_handle, &pack = *(const Descriptor*)pack_handle;
  require(plan.is_final && pack.is_final, "a plan and its pack are finalised");
  auto& configuration = plan.child(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG);
  auto operations = operations_of(configuration.child(CUDNN_ATTR_ENGINE_OPERATION_GRAPH));
  auto& engine = engine_of(configuration);
  bool is_convolution = operations[0].is_convolution();
  // Attention starts with the product of the queries and the keys, and its gradient doesn't.
  bool is_gradient = operations[0].kind != CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR;
  std::string details = is_convolution ? "convolution " + std::string(engine.name) + " and " +
                                             std::to_string(operations.size() - 1)
                        : is_gradient  ? "gradient"
                                       : "attention";
  if (!called(__func__, details)) return DECLINED;

  auto &ids = pack.all(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS),
       &pointers = pack.all(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS);
  require(ids.size() == pointers.size(), "each id has a pointer");
  std::map<int64_t, void*> addresses;
  for (size_t i = 0; i < ids.size(); i++) addresses[ids[i]] = (void*)pointers[i];
  require_on_device((void*)pack.one(CUDNN_ATTR_VARIANT_PACK_WORKSPACE), engine.workspace);

  int keys = 0;
  for (auto& operation : operations)
    if (!keys && operation.kind == CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR)
      keys = operation.result.shape[3];
  // Values that are passed from the host are read now, and not when the work runs.
  std::map<int64_t, float> scalars;
  for (auto& operation : operations) {
    auto tensors = operation.inputs;
    tensors.push_back(operation.result);
    for (auto& x : tensors) {
      require(addresses.count(x.id) != x.is_virtual, "just the real tensors have pointers");
      if (x.is_virtual) continue;
      void* data = addresses[x.id];
      require(uintptr_t(data) % x.alignment == 0, "a tensor is as aligned as it was said to be");
      if (x.is_by_value) {
        scalars[x.id] = *(const float*)data;
        continue;
      }
      require_on_device(data, x.span() * bytes_of(x.type));
      if (is_convolution)
        require(x.strides[1] == 1, "images are channels-last");
      else
        require_attention_layout(x, is_gradient, keys);
    }
  }
  enqueue(handle->stream, [=, error = error_of(__func__)]() mutable {
    for (auto& [id, scalar] : scalars) addresses[id] = &scalar;
    evaluate(operations, addresses, error);
  });
  return DONE;
}
