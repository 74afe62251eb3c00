//! Sharded checkpoints, on the hub and in a folder.

use std::collections::BTreeMap;
use std::fs;

use overdub::checkpoint::{self, Reader};
use overdub::prelude::*;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::*;

const INDEX: &str = "model.safetensors.index.json";
/// The weight and the bias that the shards hold, as a fetch prints them.
const LAYER: &str = "[1.0, 2.0] [3.0]";

/// A folder with a linear layer's weight in `1.safetensors`, and its bias in `2.safetensors`. Each
/// shard also has a copy of the other's tensor that is full of zeros.
fn folder(weight_map: Value) -> Result<TempDir> {
    let folder = tempfile::tempdir()?;
    for (shard, weight, bias) in [("1", [1f32, 2.0], 0f32), ("2", [0.0, 0.0], 3.0)] {
        let tensors = BTreeMap::from([
            ("weight".to_owned(), Tensor::from_vec(weight.to_vec(), [1, 2])?),
            ("bias".to_owned(), Tensor::from_vec(vec![bias], [1])?),
        ]);
        checkpoint::save(folder.path().join(format!("{shard}.safetensors")), &tensors)?;
    }
    let index = json!({ "metadata": { "total_size": 12 }, "weight_map": weight_map });
    fs::write(folder.path().join(INDEX), index.to_string())?;
    Ok(folder)
}

fn with_bias_in(shard: &str) -> Result<TempDir> {
    folder(json!({ "weight": "1.safetensors", "bias": shard }))
}

fn serve(folder: TempDir) -> Server {
    Server::start(move |request| match fs::read(folder.path().join(request.file_name())) {
        Ok(contents) => Reply::file(request, contents).with("x-repo-commit", COMMIT),
        Err(_) => Reply::status(404),
    })
}

#[test]
#[cfg(unix)]
fn a_sharded_model_loads_from_the_hub_and_then_from_the_cache() -> Result<()> {
    let server = serve(with_bias_in("2.safetensors")?);
    for name in ["model.safetensors", "encoder/model.safetensors"] {
        let user = User::of(&server);
        assert_eq!(user.fetch(name), LAYER);
        assert_says(&server.take_requests().last().unwrap().target, COMMIT);
        assert_eq!(user.fetch(name), LAYER);
        assert_eq!(user.offline().fetch(name), LAYER);
        assert!(server.take_requests().is_empty());
    }
    Ok(())
}

#[test]
fn a_sharded_model_loads_from_a_folder() -> Result<()> {
    let folder = with_bias_in("2.safetensors")?;
    let reader = Reader::open(overdub::hub::file(&folder, "model.safetensors")?)?;
    let files = [INDEX, "1.safetensors", "2.safetensors"].map(|name| folder.path().join(name));
    assert_eq!(reader.files(), files);
    let tensors = reader.renamed(|name| Some(format!("head.{name}")))?.tensors()?;
    assert_eq!(tensors["head.weight"].to_vec::<f32>()?, [1.0, 2.0]);
    assert_eq!(tensors["head.bias"].to_vec::<f32>()?, [3.0]);
    Ok(())
}

#[test]
fn the_hubs_error_names_the_file_that_is_missing() -> Result<()> {
    let user = User::of(&serve(with_bias_in("3.safetensors")?));
    assert_says(&user.fetch("model.safetensors"), "has no `3.safetensors`");
    assert_says(&user.offline().fetch("model.safetensors"), "`3.safetensors` isn't in the cache");
    assert_says(&user.fetch("other.safetensors"), "has no `other.safetensors`");
    Ok(())
}

#[test]
fn an_index_cannot_lead_out_of_its_folder() -> Result<()> {
    let outside = with_bias_in("2.safetensors")?;
    let absolute = outside.path().join("2.safetensors").display().to_string();
    let relative = format!("../{}/2.safetensors", outside.path().file_name().unwrap().display());
    for shard in [&absolute, &relative, "a/../../2.safetensors", "..\\2.safetensors", "C:2", ""] {
        let folder = with_bias_in(shard)?;
        let cause = "isn't a file in the index's folder";
        assert_says(&Reader::open(folder.path().join(INDEX)).unwrap_err().to_string(), cause);
        assert_says(&User::of(&serve(folder)).fetch("model.safetensors"), cause);
    }
    Ok(())
}

#[test]
fn an_index_that_disagrees_with_its_shards_is_refused() -> Result<()> {
    let cases = [
        (json!({ "bias": "3.safetensors" }), "its shard `3.safetensors` is missing"),
        (
            json!({ "scale": "1.safetensors" }),
            "it lists `scale` in `1.safetensors`, which lacks it",
        ),
        (json!({ "bias": "1.safetensors", "scale": "2.safetensors" }), "two shards hold `weight`"),
        (json!({ "bias": INDEX }), "isn't a safetensors"),
        (json!({}), "it lists no tensors"),
        (json!([]), "it isn't an index of shards"),
    ];
    for (weight_map, cause) in cases {
        let error = Reader::open(folder(weight_map)?.path().join(INDEX)).unwrap_err();
        assert_says(&error.to_string(), cause);
    }
    Ok(())
}
