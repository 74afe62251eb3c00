//! Compiles our declarations against NVIDIA's own headers.
#![expect(clippy::disallowed_methods, reason = "the tests make their own files")]

use std::collections::BTreeSet;
use std::mem::offset_of;
use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

use super::cublaslt::Suggestion;
use super::cudnn::Performance;
use super::{cublas, cublaslt, cuda, cudnn, cudnn_graph, nccl, nvrtc};

const RUST_TYPES: &str = "
typedef int c_int; typedef unsigned c_uint; typedef char c_char; typedef void c_void; typedef double f64;
typedef long long c_longlong; typedef unsigned long long c_ulonglong; typedef size_t usize;
typedef int64_t i64; typedef uint64_t u64;
";

/// Returns the path of one of the folders that `tools/get-cuda` fills.
pub(crate) fn downloaded(name: &str) -> PathBuf {
    let usual = concat!(env!("CARGO_MANIFEST_DIR"), "/../../target/nvidia");
    let folder =
        PathBuf::from(env::var_os("OVERDUB_TEST_NVIDIA").unwrap_or(usual.into())).join(name);
    folder.canonicalize().unwrap_or_else(|_| panic!("run tools/get-cuda for {}", folder.display()))
}

fn in_c(rust: &str) -> String {
    match rust.strip_prefix('*').map(str::trim_start) {
        Some(rest) if rest.starts_with("mut") => format!("{}*", in_c(rest[3..].trim_start())),
        Some(rest) => format!("{} const*", in_c(rest["const".len()..].trim_start())),
        None => rust.into(),
    }
}

/// Returns each name that we bind, with a C assertion that compiles only if our declaration is
/// right.
fn claims() -> Vec<(&'static str, String)> {
    let mut all = Vec::new();
    for &(name, size, rust) in [
        cuda::TYPES,
        nvrtc::TYPES,
        cublas::TYPES,
        cublaslt::TYPES,
        cudnn::TYPES,
        cudnn_graph::TYPES,
        nccl::TYPES,
    ]
    .concat()
    .iter()
    {
        // These are GCC's classes of pointers, structs and integers.
        let class = match rust {
            "Handle" => 5,
            "Algorithm" | "Performance" | "Suggestion" | "UniqueId" => 12,
            _ => 1,
        };
        let mut claim =
            format!("sizeof({name}) == {size} && __builtin_classify_type(*({name}*)0) == {class}");
        macro_rules! fields {
            ($type:ty: $($field:ident),*) => {$(
                let (offset, default) = (offset_of!($type, $field), <$type>::default().$field);
                let (field, size) = (stringify!($field), size_of_val(&default));
                claim += &format!(" && offsetof({name}, {field}) == {offset}");
                claim += &format!(" && sizeof((({name}*)0)->{field}) == {size}");
            )*};
        }
        if rust == "Performance" {
            fields!(Performance: algo, status, time, memory, determinism, mathType, reserved);
        }
        if rust == "Suggestion" {
            fields!(Suggestion: algo, workspaceSize, state, wavesCount, reserved);
        }
        all.push((name, format!("_Static_assert({claim}, \"{name}\");")));
    }
    for (name, value) in [
        cuda::CONSTANTS,
        nvrtc::CONSTANTS,
        cublas::CONSTANTS,
        cublaslt::CONSTANTS,
        cudnn::CONSTANTS,
        cudnn_graph::CONSTANTS,
        nccl::CONSTANTS,
    ]
    .concat()
    {
        all.push((name, format!("_Static_assert({name} == {value}, \"{name}\");")));
    }
    for (name, arguments, result) in [
        cuda::FUNCTIONS,
        nvrtc::FUNCTIONS,
        cublas::FUNCTIONS,
        cublaslt::FUNCTIONS,
        cudnn::FUNCTIONS,
        nccl::FUNCTIONS,
    ]
    .concat()
    {
        let arguments = Vec::from_iter(arguments.iter().map(|argument| in_c(argument))).join(", ");
        let signature = format!(
            "{} (*)({})",
            in_c(result),
            if arguments.is_empty() { "void" } else { &arguments }
        );
        // A macro would mean that the header calls another symbol by this name.
        let renamed = format!("#ifdef {name}\n#error {name}\n#endif");
        let claim = format!("__builtin_types_compatible_p(__typeof__(&{name}), {signature})");
        all.push((name, format!("{renamed}\n_Static_assert({claim}, \"{name}\");")));
    }
    all
}

/// Checks each claim whose name appears in the headers in these folders, and returns those names.
fn check(
    folders: &[&str],
    headers: &str,
    claims: &[(&'static str, String)],
) -> Result<BTreeSet<&'static str>, String> {
    let includes = folders.iter().map(|name| downloaded(name)).flat_map(|root| {
        let wheels = fs::read_dir(root.join("nvidia"))
            .into_iter()
            .flatten()
            .map(|entry| entry.unwrap().path());
        wheels
            .chain([root])
            .filter(|folder| folder.is_dir())
            .map(|folder| format!("-I{}/include", folder.display()))
    });
    let (includes, file) = (Vec::from_iter(includes), tempfile::NamedTempFile::new().unwrap());
    let compile = |stage, body: &str| {
        let lines = String::from_iter(
            format!("stddef stdint {headers}")
                .split(' ')
                .map(|header| format!("#include <{header}.h>\n")),
        );
        fs::write(&file, lines + RUST_TYPES + body).unwrap();
        let output = Command::new("gcc")
            .args([stage, "-w", "-xc"])
            .args(&includes)
            .arg(file.path())
            .output()
            .unwrap();
        let [out, err] =
            [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        if output.status.success() { Ok(out) } else { Err(err) }
    };
    let text = compile("-E", "")?;
    let words = BTreeSet::from_iter(text.split(|c: char| !c.is_alphanumeric() && c != '_'));
    let (names, claims): (BTreeSet<_>, Vec<_>) =
        claims.iter().filter(|(name, _)| words.contains(name)).cloned().unzip();
    compile("-fsyntax-only", &claims.join("\n")).map(|_| names)
}

fn assert_agree(folders: &[&str], headers: &str) -> BTreeSet<&'static str> {
    check(folders, headers, &claims()).unwrap_or_else(|errors| panic!("{folders:?}\n{errors}"))
}

#[test]
#[ignore = "needs gcc, and what tools/get-cuda downloads"]
fn every_type_constant_and_function_is_as_nvidia_declares_it() {
    let checked = [
        assert_agree(&["cuda11"], "cuda nvrtc"),
        assert_agree(&["cuda12", "cudnn9-cuda12"], "cuda nvrtc cublas_v2 cublasLt cudnn"),
        assert_agree(&["cuda13"], "cuda nvrtc"),
        assert_agree(&["cuda11", "nccl-cuda11"], "nccl"),
    ];
    let rest = claims()
        .into_iter()
        .map(|(name, _)| name)
        .filter(|name| !checked.iter().any(|text| text.contains(name)));
    // Only cuDNN 8 has these.
    let eights = ["OpsInfer", "OpsTrain", "CnnInfer", "CnnTrain"]
        .map(|part| format!("cudnn{part}VersionCheck"));
    assert_eq!(Vec::from_iter(rest), eights);

    for (right, wrong) in
        [("CUdeviceptr, usize", "CUdeviceptr, c_uint"), ("== 75", "== 76"), ("== 8 &&", "== 4 &&")]
    {
        let claims = Vec::from_iter(
            claims().into_iter().map(|(name, claim)| (name, claim.replace(right, wrong))),
        );
        assert!(check(&["cuda13"], "cuda", &claims).is_err(), "{wrong}");
    }
}

#[test]
#[ignore = "needs gcc, and what tools/get-cuda --all downloads"]
fn slow_the_other_versions_declare_them_alike() {
    assert!(
        assert_agree(&["cuda11", "cudnn8-cuda11"], "cublas_v2 cublasLt cudnn")
            .contains("cudnnCnnTrainVersionCheck")
    );
    assert!(
        assert_agree(
            &["cuda13", "cudnn9-cuda13", "cuda12/nvidia/cuda_cccl"],
            "cublas_v2 cublasLt cudnn"
        )
        .contains("cublasGemmEx")
    );
    assert!(assert_agree(&["cuda12", "nccl-cuda12"], "nccl").contains("ncclAllReduce"));
    assert!(assert_agree(&["cuda11", "cudnn7-cuda9"], "cudnn").contains("cudnnConvolutionForward"));
}
