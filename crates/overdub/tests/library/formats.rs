//! NumPy's files, and checkpoints that don't fit.

use std::collections::BTreeMap;
use std::fs;

use overdub::checkpoint::{self, Reader};
use overdub::nn::Linear;

use crate::*;

/// From `tools/oracle`.
fn numpy(extension: &str) -> String {
    format!("{}/tests/fixtures/numpy.{extension}", env!("CARGO_MANIFEST_DIR"))
}

#[test]
fn every_type_order_and_layout_that_numpy_wrote_is_read() -> Result<()> {
    let mut arrays = Reader::open(numpy("npz"))?.tensors()?;
    arrays.insert("single_f4".into(), Reader::open(numpy("npy"))?.tensor()?);
    assert_eq!(arrays.len(), 15);
    for (name, array) in arrays {
        let wrap =
            |bits: i32| vec![2f64.powi(bits) - 2.0, 2f64.powi(bits) - 1.0, 0.0, 1.0, 2.0, 3.0];
        let expected = match &name[name.len() - 2..] {
            "b1" => vec![1.0, 1.0, 0.0, 1.0, 1.0, 1.0],
            "u1" => wrap(8),
            "u2" => wrap(16),
            "u4" => wrap(32),
            _ => vec![-2.0, -1.0, 0.0, 1.0, 2.0, 3.0],
        };
        assert_eq!(
            (array.shape(), array.cast(DType::F64)?.to_vec()?),
            (&[2, 3][..], expected),
            "{name}"
        );
    }
    Ok(())
}

#[test]
fn what_we_write_has_numpys_bytes_and_comes_back() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let [npy, npz] = ["x.npy", "x.NPZ"].map(|name| folder.path().join(name));
    checkpoint::save(&npy, &Reader::open(numpy("npy"))?.tensor()?)?;
    assert_eq!(fs::read(&npy)?, fs::read(numpy("npy"))?);

    let mut arrays = Reader::open(numpy("npz"))?.tensors()?;
    arrays.extend([
        ("é/scalar".into(), scalar(1.0)),
        ("empty".into(), ones([0])),
        ("vector".into(), ones([3])),
    ]);
    checkpoint::save(&npz, &arrays)?;
    let contents = |all: BTreeMap<String, Tensor>| {
        Vec::from_iter(all.into_iter().map(|(name, x)| (name, x.to_string())))
    };
    assert_eq!(contents(Reader::open(&npz)?.tensors()?), contents(arrays.clone()));
    assert!(
        checkpoint::save(&npy, &arrays).is_err()
            && checkpoint::save(&npy, &ones([1]).cast(DType::BF16)?).is_err()
    );
    Ok(())
}

#[test]
fn a_numpy_file_that_is_cut_or_changed_is_refused_or_read_but_never_misread() -> Result<()> {
    let file = tempfile::NamedTempFile::new()?;
    let read = |bytes: &[u8]| {
        fs::write(&file, bytes).unwrap();
        let tensors = Reader::open(&file).and_then(Reader::tensors);
        let named = |error: &overdub::Error| {
            assert!(error.to_string().starts_with(file.path().to_str().unwrap()), "{error}")
        };
        tensors
            .inspect_err(named)
            .ok()
            .map(|all| Vec::from_iter(all.values().map(Tensor::to_string)))
    };
    for extension in ["npy", "npz"] {
        let whole = fs::read(numpy(extension))?;
        let right = read(&whole).unwrap();
        for at in 0..whole.len() {
            assert!(read(&whole[..at]).is_none());
            let mut changed = whole.clone();
            changed[at] ^= 0x11;
            // An archive has checksums, so each array that it gives is a right one.
            assert!(
                read(&changed)
                    .iter()
                    .flatten()
                    .all(|array| extension == "npy" || right.contains(array)),
                "{at}"
            );
        }
    }
    Ok(())
}

#[test]
fn a_misfit_lists_each_kind_of_fault_and_can_be_loaded_in_part() -> Result<()> {
    let file = tempfile::NamedTempFile::new()?;
    let named = |pairs: &[(&str, Tensor)]| {
        BTreeMap::from_iter(pairs.iter().map(|(name, x)| (format!("net.{name}"), x.clone())))
    };
    checkpoint::save(
        &file,
        &named(&[
            ("0.weight", ones([2, 2]).cast(DType::BF16)?),
            ("0.bias", ones([3])),
            ("extra", ones([])),
        ]),
    )?;
    let reader =
        || Reader::open(&file)?.renamed(|name| Some(name.strip_prefix("net.")?.to_owned()));
    let model = vec![Linear::new(2, 2)?; 9];
    let error = reader()?.load(&model).unwrap_err().to_string();
    for part in [
        "`1.bias` is missing",
        "and 8 more",
        "`0.bias` is f32[3], not f32[2]",
        "`extra` is unexpected",
    ] {
        assert!(error.contains(part), "{error}");
    }
    let others = ["0.bias", "1", "2", "3", "4", "5", "6", "7", "8", "extra"];
    let loaded = reader()?.load_except(&model, others)?;
    assert_eq!(values(&loaded[0].weight), [1.0; 4]);
    for (paths, cause) in [(&others[1..], "`0.bias` is f32[3]"), (&["0.b"], "a tensor at `0.b`")] {
        let error = reader()?.load_except(&model, paths).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
    assert_eq!(values(&loaded[1].weight), values(&model[1].weight));
    assert!(reader()?.renamed(|_| Some("same".into())).is_err());
    Ok(())
}
