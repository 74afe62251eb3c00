//! Files from `torch.save`, which `tools/pytorch_files.py` wrote, and pickles that no program would write.

use std::fs;
use std::path::{Path, PathBuf};

use overdub::checkpoint::{self, Reader};
use overdub::ops::Conv;
use overdub::{ErrorKind, nn};

use crate::*;

const RAMP: [f32; 6] = [0.0, 1.0, 2.0, 3.0, 4.0, 5.0];
const ALL_KINDS: [&str; 4] = ["zip-2.pt", "legacy-3.pt", "legacy-4.pt", "zip-5.pt"];

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/pytorch").join(name)
}

fn part(file: &str, path: &str) -> Result<Reader> {
    Reader::open(fixture(file))?.part(path)
}

#[track_caller]
fn assert_refused<T>(outcome: Result<T>, cause: &str) {
    let Err(error) = outcome else { panic!("nothing said `{cause}`") };
    assert!(error.to_string().contains(cause), "{error}");
}

#[test]
fn a_checkpoint_from_a_gpu_gives_pytorchs_logits() -> Result<()> {
    let features = nn::Sequential::new().then(nn::Conv2d::new(2, 4, 3, Conv::new())?);
    let features = features.then(nn::BatchNorm::new(4)?).then(nn::Relu).then(nn::Flatten);
    let blank = features.then(nn::Linear::new(16, 3)?);
    let part = |path| part("checkpoint.pth", path);
    let logits = part("model.module")?.load(&blank)?.forward(&part("batch")?.tensor()?)?;
    assert_near(&logits, &values(&part("logits")?.tensor()?), 1e-5);

    let file = Reader::open(fixture("checkpoint.pth"))?;
    assert_eq!(
        [&file.notes()["epoch"], &file.notes()["optimizer.param_groups.0.lr"]],
        ["3", "0.125"]
    );
    assert_eq!(file.shape("optimizer.state.5.momentum_buffer"), Some(&[3][..]));
    assert_refused(file.load(&blank), "`Reader::part(\"model.module\")`");
    assert_refused(part("mod"), "`batch`, `logits`, `model`, `optimizer`");
    Ok(())
}

#[test]
fn every_type_wrapper_and_plain_value_is_read_in_both_forms_and_each_protocol() -> Result<()> {
    use DType::*;
    let names =
        ["float32", "float64", "float16", "bfloat16", "int64", "int32", "int8", "uint8", "bool"];
    for file in ALL_KINDS {
        let types = part(file, "types")?.tensors()?;
        for (name, dtype) in names.into_iter().zip([F32, F64, F16, BF16, I64, I32, I8, U8, Bool]) {
            let expected = tensor(&RAMP, [2, 3]).cast(dtype)?;
            assert_eq!(types[name].to_string(), expected.to_string());
            assert_eq!(types[name].dtype(), dtype);
        }
        let complex = part(file, "complex")?.tensors()?;
        assert!(complex.values().map(Tensor::dtype).eq([C64, C128, C64]));
        assert_eq!(values(&complex["0"].view_as_real()?), RAMP);
        assert_eq!(complex["1"].view_as_real()?.to_vec::<f64>()?, [2.0, 3.0, 4.0, 5.0]);
        assert_eq!(values(&complex["2"].view_as_real()?), [0.0, -1.0, 2.0, -3.0, 4.0, -5.0]);
        let wrapped = part(file, "wrapped")?.tensors()?;
        assert!(wrapped.keys().eq(["0", "1.0", "1.1", "2.7"]), "{wrapped:?}");
        assert!(wrapped.values().all(|x| values(x) == RAMP));
        let notes = Reader::open(fixture(file))?.notes().clone();
        let notes = Vec::from_iter(notes.iter().map(|(name, value)| format!("{name}={value}")));
        let large = format!("plain.large={}", -(1i128 << 70));
        assert_eq!(notes, ["plain.done=true", &large, "plain.name=café", "plain.rate=0.001"]);
    }
    assert_eq!(values(&checkpoint::load(fixture("bare.pt"), &ones([2, 3]))?), RAMP);
    let list = checkpoint::load(fixture("no-checksums.pt"), &[ones([3, 2]), ones([2, 3])])?;
    assert_eq!(list.each_ref().map(values), [[0.0, 3.0, 1.0, 4.0, 2.0, 5.0], RAMP]);
    Ok(())
}

#[test]
fn views_keep_their_elements_and_share_their_storage() -> Result<()> {
    let expected: [(&str, &[usize], &[f32]); 7] = [
        ("strided", &[3], &[3.0, 7.0, 11.0]),
        ("transposed", &[2, 2], &[4.0, 8.0, 5.0, 9.0]),
        ("repeated", &[2, 2], &[5.0, 6.0, 5.0, 6.0]),
        ("overlapping", &[2, 3], &[0.0, 1.0, 2.0, 1.0, 2.0, 3.0]),
        ("scalar", &[], &[9.0]),
        ("negated", &[2], &[-1.0, -2.0]),
        ("empty", &[0, 3], &[]),
    ];
    for file in ALL_KINDS {
        let views = part(file, "views")?.tensors()?;
        for (name, shape, elements) in expected {
            assert_eq!(
                (views[name].shape(), &values(&views[name])[..]),
                (shape, elements),
                "{name}"
            );
        }
        assert!(
            expected[..5]
                .iter()
                .all(|(name, ..)| views[*name].storage().is(views["base"].storage()))
        );
    }
    Ok(())
}

#[test]
fn a_tensor_that_we_cannot_hold_is_refused_by_name() -> Result<()> {
    for (file, kind) in ALL_KINDS.into_iter().flat_map(|file| {
        ["int16", "float8_e4m3fn", "qint8", "sparse", "meta"].map(|kind| (file, kind))
    }) {
        let error = part(file, &format!("unsupported.{kind}"))?.tensor().unwrap_err().to_string();
        let (_, cause) = error.split_once(&format!("`unsupported.{kind}` is ")).unwrap();
        assert!(cause.contains(kind), "{error}");
    }
    Ok(())
}

#[test]
fn a_tied_weight_loads_under_either_of_its_names_from_one_file_or_from_shards() -> Result<()> {
    let folder = tempfile::tempdir()?;
    for shard in ["shard-1.bin", "shard-2.bin"] {
        fs::copy(fixture(shard), folder.path().join(shard))?;
    }
    let index = folder.path().join("pytorch_model.bin.index.json");
    let shards =
        r#"{"0.weight": "shard-1.bin", "1.weight": "shard-1.bin", "1.bias": "shard-2.bin"}"#;
    fs::write(&index, format!(r#"{{"weight_map": {shards}}}"#))?;
    let blank = |names: &[&str]| {
        let shaped = |name: &str| if name == "1.bias" { ones([2]) } else { ones([2, 3]) };
        std::collections::BTreeMap::from_iter(
            names.iter().map(|&name| (name.to_owned(), shaped(name))),
        )
    };
    for file in [fixture("tied.bin"), index] {
        for name in ["0.weight", "1.weight"] {
            assert_eq!(values(&checkpoint::load(&file, &blank(&[name, "1.bias"]))?[name]), RAMP);
        }
        assert_refused(checkpoint::load(&file, &blank(&["1.bias"])), "`0.weight` is unexpected");
    }
    Ok(())
}

#[test]
fn a_file_that_asks_to_run_something_is_refused_with_advice() {
    for (file, cause) in [
        ("call.pt", "it asks for `math.sqrt`, and nothing in a file is ever run"),
        ("call-legacy.pt", "it asks for `math.sqrt`"),
        ("model.pt", "`__main__.Net`; save only the weights, with `torch.save(model.state_dict()"),
        ("model-legacy.pt", "it holds a whole pickled model"),
        ("script.pt", "it is a TorchScript program"),
    ] {
        assert_refused(Reader::open(fixture(file)), cause);
    }
}

fn open(bytes: &[u8]) -> Result<Reader> {
    let file = tempfile::NamedTempFile::new()?;
    fs::write(&file, bytes)?;
    Reader::open(&file)
}

/// Opens a file in the legacy form, with these instructions and one storage, `0`, that holds 1 and 2.
fn with_pickle(instructions: &[u8]) -> Result<Reader> {
    let start = b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19.\x80\x02M\xe9\x03.}.";
    let elements = [1f32, 2.0].map(f32::to_le_bytes).concat();
    let unused = [&storage(2), &b"0"[..]].concat();
    open(
        &[start, &unused[..], instructions, b".]U\x010a.", &2u64.to_le_bytes(), &elements].concat(),
    )
}

fn integer(value: i64) -> Vec<u8> {
    [&b"\x8a\x08"[..], &value.to_le_bytes()].concat()
}

fn storage(len: i64) -> Vec<u8> {
    [&b"(U\x07storagectorch\nFloatStorage\nU\x010U\x03cpu"[..], &integer(len), b"NtQ"].concat()
}

fn view(len: i64, offset: i64, shape: &[i64], strides: &[i64]) -> Vec<u8> {
    let tuple = |sizes: &[i64]| {
        [b"(".to_vec(), sizes.iter().copied().flat_map(integer).collect(), b"t".to_vec()].concat()
    };
    let function = b"ctorch._utils\n_rebuild_tensor\n(".to_vec();
    [function, storage(len), integer(offset), tuple(shape), tuple(strides), b"tR".to_vec()].concat()
}

#[test]
fn python_2s_ordered_dict_is_read() -> Result<()> {
    let pairs = [&b"ccollections\nOrderedDict\n]](U\x01w"[..], &view(2, 1, &[1], &[1]), b"ea\x85R"];
    assert_eq!(values(&with_pickle(&pairs.concat())?.part("w")?.tensor()?), [2.0]);
    Ok(())
}

#[test]
fn a_pickle_that_would_take_all_time_or_memory_is_refused() {
    let (huge, sound) = (1 << 40, view(2, 0, &[2], &[1]));
    let doubling = [&b"N"[..], &b"q\x00h\x00\x86".repeat(64)].concat();
    let same_path = [&b"}(U\x03a.0"[..], &sound, b"U\x01a", &sound, b"\x85u"].concat();
    let cases: [(&[u8], &str); 14] = [
        (&view(2, 1, &[2], &[1]), "reaches past the 2 elements"),
        (&view(2, 0, &[3, 3], &[i64::MAX, i64::MAX]), "reaches past"),
        (&view(2, 0, &[2], &[]), "reaches past"),
        (&view(2, 0, &[2], &[-1]), "a size is negative"),
        (&view(2, 0, &[huge, huge], &[0, 0]), "above the limit of 100 times"),
        (&view(huge, 0, &[huge], &[1]), "its storage `0` has 8 bytes"),
        (&view(2, 0, &[1; 65], &[1; 65]), "the limit of 64"),
        (&[&b"N"[..], &[0x85; 100_000]].concat(), "nests deeper"),
        (b"]q\x00h\x00a", "nests deeper"),
        (&doubling, "the limit of 100 MB"),
        (b"\x8d\xff\xff\xff\xff\xff\xff\xff\x7f", "cut short"),
        (b"j\xff\xff\xff\xff", "an unknown object"),
        (&b"(".repeat(1 << 22), "more instructions than the limit"),
        (&same_path, "two tensors have the path `a.0`"),
    ];
    for (instructions, cause) in cases {
        assert_refused(with_pickle(instructions), cause);
    }
    assert_refused(open(b"\x80\x04]."), "not from `torch.save`");
}

#[test]
fn a_file_that_is_cut_is_refused_and_a_changed_archive_is_never_misread() -> Result<()> {
    let read = |bytes: &[u8]| -> Result<_> {
        let tensors = open(bytes)?.tensors()?;
        Ok(Vec::from_iter(tensors.into_iter().map(|(name, x)| (name, x.to_string()))))
    };
    for (file, has_checksums) in [("bare.pt", true), ("shard-2.bin", false)] {
        let whole = fs::read(fixture(file))?;
        let right = read(&whole)?;
        for at in 0..whole.len() {
            assert_eq!(read(&whole[..at]).unwrap_err().kind(), ErrorKind::Format, "{at}");
            let mut changed = whole.clone();
            changed[at] ^= 0x11;
            assert!(read(&changed).iter().all(|found| !has_checksums || *found == right), "{at}");
        }
    }
    Ok(())
}
