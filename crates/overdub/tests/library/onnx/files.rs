//! Files that are odd, unsupported or damaged.

use std::fs;

use super::wire::*;
use super::*;

pub(super) fn open(bytes: &[u8]) -> Result<Model> {
    let folder = tempfile::tempdir()?;
    fs::write(folder.path().join("m.onnx"), bytes)?;
    Model::open(folder.path().join("m.onnx"))
}

#[track_caller]
pub(super) fn assert_refused(outcome: Result<impl std::fmt::Debug>, causes: &[&str]) {
    let message = outcome.unwrap_err().to_string();
    assert!(causes.iter().all(|cause| message.contains(cause)), "{message}");
}

pub(super) fn sizes(name: &str, values: &[i64]) -> Message {
    values
        .iter()
        .fold(stored(name, INT64, &[values.len() as i64]), |tensor, &value| tensor.int(7, value))
}

#[test]
fn everything_that_is_unsupported_is_listed_at_once() {
    let nodes = [
        node("StringSplit", &["x"], "a"),
        node("Gelu", &["a"], "b").bytes(7, "com.example"),
        node("Relu", &["b"], "c").with_int("leak", 1),
        node("Pad", &["c", "w"], "d").with_text("mode", "mirror"),
        node("Cast", &["d"], "e").with_int("to", 5),
        node("Softmax", &["e"], "f").with_text("axis", "last"),
        node("Mish", &["f"], "g"),
        node("Add", &["g"], "y"),
    ];
    let causes = [
        "m.onnx: ",
        "the operator StringSplit",
        "the operator com.example.Gelu",
        "Relu with the attribute `leak`",
        "Pad with `mode` \"mirror\"",
        "the element type int16",
        "the element type uint16",
        "Softmax with `axis` of the wrong type",
        "Mish with opset 13 (it needs 18 or later)",
        "Add with 1 inputs",
    ];
    assert_refused(open(&model(13, &nodes, &[stored("w", 4, &[0])])), &causes);
    assert_refused(open(&model(99, &[node("Relu", &["x"], "y")], &[])), &["opset 99"]);
}

#[test]
fn an_older_opset_keeps_its_own_meaning() -> Result<()> {
    for (opset, share) in [(11, 1.0 / 6.0), (13, 0.5)] {
        let softmax =
            open(&model(opset, &[node("Softmax", &["x"], "y").with_int("axis", 1)], &[]))?;
        assert_near(&softmax.forward(&ones([1, 2, 3]))?, &[share; 6], 1e-6);
    }
    Ok(())
}

#[test]
fn nodes_may_come_in_any_order_but_not_in_a_cycle() -> Result<()> {
    let unsorted = open(&model(13, &[node("Neg", &["a"], "y"), node("Abs", &["x"], "a")], &[]))?;
    assert_eq!(values(&unsorted.forward(&vector(&[2.0, -3.0]))?), [-2.0, -3.0]);
    assert_refused(
        open(&model(13, &[node("Add", &["x", "a"], "y"), node("Abs", &["y"], "a")], &[])),
        &["cycle"],
    );
    assert_refused(
        open(&model(13, &[node("Abs", &["z"], "y")], &[])),
        &["`z`, which nothing defines"],
    );
    assert_refused(
        open(&model(13, &vec![node("Abs", &["x"], "y"); 2], &[])),
        &["defines `y` twice"],
    );
    Ok(())
}

#[test]
fn absurd_sizes_are_refused_before_memory_is_taken() -> Result<()> {
    let with = |tensor: Message| open(&model(13, &[node("Add", &["x", "w"], "y")], &[tensor]));
    assert_refused(
        with(stored("w", FLOAT, &[1 << 40]).bytes(9, [0; 4])),
        &["`w`", "it has 4 bytes"],
    );
    assert_refused(with(stored("w", FLOAT, &[1 << 40, 1 << 40])), &["impossible"]);
    assert_refused(with(stored("w", FLOAT, &[-1])), &["impossible"]);
    assert_refused(with(stored("w", FLOAT, &[1; 65]).bytes(9, [0; 4])), &["65 axes"]);
    let cases = [
        ("Tile", vec![1 << 50], "could not allocate"),
        ("Pad", vec![1 << 50, i64::MAX], "overflow"),
        ("Reshape", vec![-1, -1], "can't take the shape"),
        ("Unsqueeze", (0..100_000).collect(), "the limit is 64"),
    ];
    for (op_type, setting, cause) in cases {
        let model = open(&model(13, &[node(op_type, &["x", "w"], "y")], &[sizes("w", &setting)]))?;
        assert_refused(model.forward(&vector(&[1.0, 2.0])), &[op_type, cause]);
    }
    Ok(())
}

#[test]
fn external_data_is_read_only_from_the_models_folder() -> Result<()> {
    let root = tempfile::tempdir()?;
    let (folder, secret) = (root.path().join("model"), root.path().join("secret"));
    fs::create_dir_all(folder.join("weights"))?;
    let bytes = [1f32, 2.0, 3.0].map(f32::to_le_bytes).concat();
    [&secret, &folder.join("weights/w")].iter().try_for_each(|path| fs::write(path, &bytes))?;
    let open = |entries: &[(&str, &str)]| {
        let weight = external(stored("w", FLOAT, &[2]), entries);
        fs::write(folder.join("m.onnx"), model(13, &[node("Add", &["x", "w"], "y")], &[weight]))?;
        Model::open(folder.join("m.onnx"))
    };
    assert_eq!(
        values(&open(&[("location", "weights/w"), ("offset", "4")])?.forward(&scalar(0.0))?),
        [2.0, 3.0]
    );
    assert_refused(open(&[("location", "weights/w"), ("offset", "8")]), &["but it has 12"]);
    assert_refused(open(&[("location", "weights/w"), ("length", "12")]), &["needs 8"]);
    assert_refused(open(&[("location", "absent")]), &["`absent`", "beside the model"]);
    assert_refused(open(&[("location", "../secret")]), &["outside the model's folder"]);
    assert_refused(
        open(&[("location", secret.to_str().unwrap())]),
        &["outside the model's folder"],
    );
    #[cfg(unix)]
    {
        std::os::unix::fs::symlink(&secret, folder.join("link"))?;
        assert_refused(open(&[("location", "link")]), &["outside the model's folder"]);
    }
    Ok(())
}

#[test]
#[cfg(unix)]
fn external_data_is_read_from_any_blob_of_the_models_own_cache() -> Result<()> {
    let open = |model_blob: &str, data_blob: &str| {
        let root = tempfile::tempdir()?;
        let folder = root.path().join("hub/models--me--net/snapshots/0123/onnx");
        fs::create_dir_all(&folder)?;
        let weight = external(stored("w", FLOAT, &[1]), &[("location", "m.onnx_data")]);
        let graph = model(13, &[node("Add", &["x", "w"], "y")], &[weight]);
        let files =
            [("m.onnx", model_blob, &graph[..]), ("m.onnx_data", data_blob, &2f32.to_le_bytes())];
        for (name, blob, bytes) in files {
            let blob = root.path().join(blob);
            fs::create_dir_all(blob.parent().unwrap())?;
            fs::write(&blob, bytes)?;
            std::os::unix::fs::symlink(blob, folder.join(name))?;
        }
        Model::open(folder.join("m.onnx"))
    };
    for model_blob in ["hub/blobs/aa/aa01", "hub/models--me--net/blobs/aa01"] {
        for data_blob in ["hub/blobs/bb/bb02", "hub/models--me--net/blobs/bb02"] {
            assert_eq!(values(&open(model_blob, data_blob)?.forward(&scalar(1.0))?), [3.0]);
        }
        for secret in ["token", "hub/token", "blobs/bb/bb02", "hub/models--you--net/blobs/bb02"] {
            assert_refused(open(model_blob, secret), &["outside the model's folder"]);
        }
    }
    Ok(())
}

#[test]
fn a_size_that_depends_on_values_leaves_a_model_compiled() -> Result<()> {
    let nodes = [node("Cast", &["x"], "n").with_int("to", INT64), node("Tile", &["x", "n"], "y")];
    let model = open(&model(13, &nodes, &[]))?;
    let runner = Runner::new(&model);
    for count in [2u8, 3] {
        let y = runner.run(&Tensors::from([("x".into(), vector(&[count.into()]))]))?;
        assert_eq!(values(&y["y"]), vec![f32::from(count); count.into()]);
    }
    assert_eq!(runner.compilations(), 1);
    Ok(())
}

#[test]
fn no_cut_and_no_changed_byte_gives_another_model() -> Result<()> {
    let (folder, net, x) = (tempfile::tempdir()?, net()?, images(2)?);
    Export::new().save(folder.path().join("m.onnx"), &images(1)?, |x| net.forward(x))?;
    let whole = fs::read(folder.path().join("m.onnx"))?;
    // The checksum's field has a tag and a length before its text.
    let (body, trailer) = whole.split_at(whole.len() - "overdub-crc32:01234567".len() - 2);
    let expected = values(&open(body)?.forward(&x)?);
    for at in 0..whole.len() {
        if at != body.len() {
            assert_refused(open(&whole[..at]), &["m.onnx: "]);
        }
        for change in [1, 0x7f] {
            let mut bytes = whole.clone();
            bytes[at] ^= change;
            if let Ok(model) = open(&bytes) {
                assert!(at >= body.len() && values(&model.forward(&x)?) == expected, "byte {at}");
            }
            // Without the checksum, it still never panics.
            _ = open(&bytes[..body.len()]).and_then(|model| model.forward(&x));
        }
    }
    // A tool that saves it again moves the checksum forward, where it says nothing of the file.
    assert_eq!(values(&open(&[&body[..2], trailer, &body[2..]].concat())?.forward(&x)?), expected);
    Ok(())
}

#[test]
#[ignore = "writes a model of 2 GB twice, and takes 8 GB of memory"]
fn weights_beyond_a_protocol_buffer_go_to_a_second_file_that_is_replaced_with_the_first()
-> Result<()> {
    let (folder, rows) = (tempfile::tempdir()?, Tensor::from_vec(vec![0i64, 499_999], [2])?);
    let (path, data) = (folder.path().join("m.onnx"), folder.path().join("m.onnx.data"));
    for value in [1.0, 2.0] {
        let table = Tensor::from_vec(vec![value; 500_000_000], [500_000, 1000])?;
        Export::new().fixed_batch().save(&path, &rows, |rows| table.index_select(0, rows))?;
        drop(table);
        assert_eq!(values(&Model::open(&path)?.forward(&rows)?), [value; 2000]);
        assert!(folder.path().read_dir()?.count() == 2 && data.metadata()?.len() > 2_000_000_000);
    }
    std::io::Write::write_all(&mut fs::File::options().write(true).open(&data)?, &[1])?;
    assert_refused(Model::open(&path), &["m.onnx.data", "doesn't match its checksum"]);
    Ok(())
}

/// The rows are expanded to the shape of the values, and the last update of a row wins.
#[test]
fn whole_slices_are_scattered_as_single_elements_are() -> Result<()> {
    let rows = [2, 0, -1].iter().fold(stored("rows", INT64, &[1, 3]), |all, &row| all.int(7, row));
    let nodes = [
        node("Expand", &["rows", "shape"], "indices"),
        node("Neg", &["x"], "updates"),
        node("ScatterElements", &["x", "indices", "updates"], "y").with_int("axis", 1),
    ];
    let model = open(&model(16, &nodes, &[rows, sizes("shape", &[2, 3])]))?;
    let x = tensor(&[1.0, 2.0, 3.0, 4.0, 5.0, 6.0], [2, 3]);
    let compiled = Runner::new(&model).run(&Tensors::from([("x".into(), x.clone())]))?;
    for y in [&model.forward(&x)?, &compiled["y"]] {
        assert_eq!(values(y), [-2.0, 2.0, -3.0, -5.0, 5.0, -6.0]);
    }
    Ok(())
}
