//! Files that are saved whole, and refused by name when they are wrong.

use std::collections::BTreeMap;
use std::fs;

use overdub::checkpoint::{self, Reader};
use overdub::{ErrorKind, nn};

use crate::*;

/// A safetensors file, put together by hand.
fn file(header: &str, data: &[u8]) -> Vec<u8> {
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), data].concat()
}

#[test]
fn every_type_and_view_comes_back_and_the_bytes_never_vary() -> Result<()> {
    let (folder, ramp) =
        (tempfile::tempdir()?, Tensor::arange(6)?.reshape([2, 3])?.transpose(0, 1)?);
    let types = [
        DType::F32,
        DType::F64,
        DType::F16,
        DType::BF16,
        DType::I64,
        DType::I32,
        DType::U8,
        DType::Bool,
    ];
    let model = (types.map(|dtype| ramp.cast(dtype).unwrap()), ones([0, 2]), ones([]));
    let notes = BTreeMap::from(["a", "b", "c"].map(|key| (key.to_owned(), "é\"\n".to_owned())));
    let paths = ["first", "second"].map(|name| folder.path().join(name));
    paths.iter().try_for_each(|path| checkpoint::save_with_notes(path, &model, &notes))?;
    assert_eq!(fs::read(&paths[0])?, fs::read(&paths[1])?);
    assert_eq!((Reader::open(&paths[0])?.notes(), folder.path().read_dir()?.count()), (&notes, 2));

    let blank = model.adapt(|leaf| leaf.tensor().full_like(0))?;
    for (loaded, saved) in
        checkpoint::load(&paths[0], &blank)?.tensors()?.values().zip(model.tensors()?.values())
    {
        assert_eq!((loaded.shape(), loaded.to_bytes()?), (saved.shape(), saved.to_bytes()?));
    }
    Ok(())
}

#[test]
fn no_flipped_bit_changes_what_a_file_means_in_silence() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("model.safetensors");
    let notes = BTreeMap::from([("a".to_owned(), "b".to_owned())]);
    checkpoint::save_with_notes(&path, &BTreeMap::from([("w", vector(&[1.0, 2.0]))]), &notes)?;
    let whole = fs::read(&path)?;
    // Python's `zlib.crc32` of `{"a":"b"}["w","F32",[2]]` and the two floats.
    assert!(String::from_utf8_lossy(&whole).contains(r#"crc32\":778655407}"#));
    for bit in 0..8 * whole.len() {
        let mut damaged = whole.clone();
        damaged[bit / 8] ^= 1 << (bit % 8);
        fs::write(&path, damaged)?;
        // With the name of our metadata spoilt, it is a plain file that has no notes.
        if let Ok(reader) = Reader::open(&path) {
            assert!(reader.notes().is_empty() || *reader.notes() == notes, "bit {bit}");
            assert_eq!(values(&reader.tensors()?["w"]), [1.0, 2.0], "bit {bit}");
        }
    }
    Ok(())
}

#[test]
fn damaged_files_are_refused_by_name() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("model.safetensors");
    checkpoint::save(&path, &ones([5]))?;
    let whole = fs::read(&path)?;
    let entry = |dtype, shape, end| {
        format!(r#"{{"":{{"dtype":"{dtype}","shape":{shape},"data_offsets":[0,{end}]}}}}"#)
    };
    let mut files: Vec<_> = (0..whole.len()).map(|len| whole[..len].to_vec()).collect();
    files.extend([
        [&whole[..], b"\n"].concat(),
        u64::MAX.to_le_bytes().repeat(4),
        file("not json", &[]),
        file(&entry("F32", "[1000000000000]", 4_000_000_000_000u64), &[0; 8]),
        file(&entry("F32", "[4294967296,4294967296,2]", 0), &[]),
        file(&entry("F32", "[5]", 8), &[0; 8]),
        file(&entry("I16", "[5]", 10), &[0; 10]),
        file(&entry("F64", "[5]", 40), &[0; 40]),
        file(r#"{"__metadata__":{"overdub":"{\"version\":2}"}}"#, &[]),
    ]);
    for bytes in files {
        fs::write(&path, &bytes)?;
        let error = checkpoint::load(&path, &ones([5])).unwrap_err();
        assert!(
            error.kind() == ErrorKind::Format && error.to_string().contains("model.safetensors: "),
            "{error}"
        );
    }
    assert!(Reader::open(&path).unwrap_err().to_string().contains("format version 2"));
    Ok(())
}

#[test]
fn a_file_that_does_not_fit_lists_every_difference() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("model");
    checkpoint::save(&path, &(nn::Linear::new(2, 3)?.without_bias(), ones([1])))?;
    let error = checkpoint::load(&path, &(nn::Linear::new(4, 3)?,)).unwrap_err().to_string();
    assert!(
        error.ends_with(
            "`0.bias` is missing; `0.weight` is f32[3, 2], not f32[3, 4]; `1` is unexpected"
        ),
        "{error}"
    );
    Ok(())
}

#[test]
fn a_place_that_can_not_hold_a_file_is_refused() -> Result<()> {
    let folder = tempfile::tempdir()?;
    for path in
        [folder.path().to_owned(), folder.path().join("missing/model"), folder.path().join("new/")]
    {
        assert_eq!(checkpoint::save(&path, &ones([1])).unwrap_err().kind(), ErrorKind::Io);
    }
    assert_eq!(folder.path().read_dir()?.count(), 0);
    Ok(())
}

#[cfg(unix)]
#[test]
fn saving_through_a_link_keeps_the_link_and_the_permissions() -> Result<()> {
    use std::os::unix::fs::{PermissionsExt, symlink};

    let folder = tempfile::tempdir()?;
    let (target, link) = (folder.path().join("target"), folder.path().join("link"));
    fs::write(&target, "old")?;
    fs::set_permissions(&target, fs::Permissions::from_mode(0o640))?;
    symlink(&target, &link)?;
    checkpoint::save(&link, &scalar(2.0))?;
    assert!(link.is_symlink() && target.metadata()?.permissions().mode() & 0o777 == 0o640);
    assert_eq!(values(&checkpoint::load(&target, &scalar(0.0))?), [2.0]);
    Ok(())
}
