//! The functions and classes that a file may name. They are a subset of those that PyTorch allows
//! with `weights_only=True`.

use overdub_core::{DType, Error, Result};

use super::pickle::{Id, Object, Pickle, damaged};
use crate::checkpoint::entry::malformed;

/// An element type, by PyTorch's name for it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Element {
    pub(super) name: &'static str,
    /// The class of its storage. The newer types have none, and are stored as bytes.
    storage: &'static str,
    /// Its size in bytes.
    pub(super) size: usize,
    /// What it is read as, if tensors can hold it.
    pub(super) dtype: Option<DType>,
}

const fn element(
    name: &'static str,
    storage: &'static str,
    size: usize,
    dtype: Option<DType>,
) -> Element {
    Element { name, storage, size, dtype }
}

const BYTE: Element = element("uint8", "ByteStorage", 1, Some(DType::U8));

const ELEMENTS: &[Element] = &[
    element("float32", "FloatStorage", 4, Some(DType::F32)),
    element("float64", "DoubleStorage", 8, Some(DType::F64)),
    element("float16", "HalfStorage", 2, Some(DType::F16)),
    element("bfloat16", "BFloat16Storage", 2, Some(DType::BF16)),
    element("int64", "LongStorage", 8, Some(DType::I64)),
    element("int32", "IntStorage", 4, Some(DType::I32)),
    element("int8", "CharStorage", 1, Some(DType::I8)),
    BYTE,
    element("bool", "BoolStorage", 1, Some(DType::Bool)),
    element("complex64", "ComplexFloatStorage", 8, Some(DType::C64)),
    element("complex128", "ComplexDoubleStorage", 16, Some(DType::C128)),
    element("int16", "ShortStorage", 2, None),
    element("qint8", "QInt8Storage", 1, None),
    element("qint32", "QInt32Storage", 4, None),
    element("quint8", "QUInt8Storage", 1, None),
    element("quint4x2", "QUInt4x2Storage", 1, None),
    element("quint2x4", "QUInt2x4Storage", 1, None),
    element("uint16", "", 2, None),
    element("uint32", "", 4, None),
    element("uint64", "", 8, None),
    element("complex32", "", 4, None),
    element("float8_e4m3fn", "", 1, None),
    element("float8_e4m3fnuz", "", 1, None),
    element("float8_e5m2", "", 1, None),
    element("float8_e5m2fnuz", "", 1, None),
    element("float8_e8m0fnu", "", 1, None),
    element("float4_e2m1fn_x2", "", 1, None),
];

/// What an allowed name means.
#[derive(Clone, Copy, Debug)]
pub(super) enum Global {
    /// Makes a view, from a storage, an offset, a shape and strides. Its flags follow its element
    /// type if it names one, and otherwise stand in that place.
    Tensor { names_element: bool },
    /// Makes a tensor from the one that is its first argument.
    Wrapper,
    /// Makes a tensor with attributes, from a function, a class and that function's arguments.
    WithAttributes,
    /// Makes a sparse tensor, from a layout and its parts.
    Sparse,
    /// Makes a tensor that has no elements, from a type and a shape.
    Meta,
    /// `OrderedDict`.
    Dict,
    /// `torch.Size`.
    Size,
    /// An element type, or the class of its storage.
    Element(Element),
    /// Something that holds no tensor.
    Ignored,
}

fn allowed(module: &str, name: &str) -> Option<Global> {
    Some(match (module, name) {
        ("torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2" | "_rebuild_qtensor") => {
            Global::Tensor { names_element: false }
        }
        ("torch._utils", "_rebuild_tensor_v3") => Global::Tensor { names_element: true },
        ("torch._utils", "_rebuild_parameter" | "_rebuild_parameter_with_state")
        | ("torch._utils", "_rebuild_device_tensor_from_cpu_tensor")
        | ("torch.nn.parameter", "Parameter") => Global::Wrapper,
        ("torch._tensor", "_rebuild_from_type_v2") => Global::WithAttributes,
        ("torch._utils", "_rebuild_sparse_tensor") => Global::Sparse,
        ("torch._utils", "_rebuild_meta_tensor_no_storage") => Global::Meta,
        ("collections", "OrderedDict") => Global::Dict,
        ("torch", "Size") => Global::Size,
        ("torch.storage", "UntypedStorage") => Global::Element(BYTE),
        ("torch", "Tensor" | "device" | "per_tensor_affine" | "per_channel_affine")
        | ("torch.serialization", "_get_layout")
        | ("collections", "Counter")
        | ("builtins" | "__builtin__", "set" | "complex" | "bytearray")
        | ("_codecs", "encode") => Global::Ignored,
        ("torch", name) if !name.is_empty() => {
            let is_named = |element: &&Element| name == element.name || name == element.storage;
            Global::Element(*ELEMENTS.iter().find(is_named)?)
        }
        _ => return None,
    })
}

impl Pickle {
    /// Fails if the pickle names anything that isn't allowed, even where nothing uses it.
    pub(super) fn check_globals(&self) -> Result<()> {
        let is_global = |&id: &Id| matches!(self.objects()[id], Object::Global(..));
        (0..self.objects().len()).filter(is_global).try_for_each(|id| self.global(id).map(drop))
    }

    pub(super) fn global(&self, id: Id) -> Result<Global> {
        let Object::Global(module, name) = self.objects()[id] else {
            return Err(damaged("a function or a class is missing"));
        };
        let (module, name) = (self.text(module)?, self.text(name)?);
        allowed(module, name).ok_or_else(|| self.refusal(module, name))
    }

    pub(super) fn element(&self, id: Id) -> Result<Element> {
        match self.global(id)? {
            Global::Element(element) => Ok(element),
            _ => Err(damaged("an element type is missing")),
        }
    }

    fn refusal(&self, module: &str, name: &str) -> Error {
        let global = format!("{module:.100}.{name:.100}");
        let global = global.escape_debug();
        // Every `nn.Module` has this attribute, whatever its class is called.
        let is_of_module =
            |object: &Object| matches!(object, Object::Text(text) if text == "_modules");
        malformed(match self.objects().iter().any(is_of_module) {
            true => format!(
                "it holds a whole pickled model, which needs Python to run `{global}`; \
                 save only the weights, with `torch.save(model.state_dict(), path)`"
            ),
            false => format!(
                "it asks for `{global}`, and nothing in a file is ever run; if you trust the file, \
                 load it in PyTorch, and save only its tensors and plain data"
            ),
        })
    }
}
