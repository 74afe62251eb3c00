//! Files of tensors: NumPy's, PyTorch's, safetensors and ONNX.

use std::path::Path;
use std::{env, fs};

use overdub::checkpoint::Reader;
use overdub::onnx::{Export, Model, Runner};
use overdub::ops::{self, Conv, Padding, Pool, Resize};
use overdub::prelude::*;
use overdub::random::Generator;
use overdub::{ensure, nn};

use super::{Seed, change, folder, fuzz, protobuf};

/// The most elements of an input, since more would only take time.
const MAX_INPUT: usize = 1 << 16;

#[test]
fn numpy_files() {
    let fixture = |name| fs::read(format!("{}/tests/fixtures/{name}", env!("CARGO_MANIFEST_DIR")));
    let seeds = ["numpy.npy", "numpy.npz"].map(|name| (name, fixture(name).unwrap()));
    // A `.npy` has its header's length in bytes 8 and 9, and the header ends its first line.
    let change = |random: &mut _, file: &[u8]| {
        let mut file = change::text(random, file);
        let end = file.iter().skip(10).position(|&byte| byte == b'\n');
        if let Some(end) = end.filter(|_| file.starts_with(b"\x93NUMPY")) {
            file[8..10].copy_from_slice(&(end as u16 + 1).to_le_bytes());
        }
        file
    };
    fuzz(&folder("numpy"), &seeds, 2000, change, |path| {
        Reader::open(path)?.tensors()?.values().try_for_each(|x| x.to_bytes().map(drop))
    });
}

/// Only one of the archives has checksums, which would refuse nearly every change.
#[test]
fn pytorch_files() {
    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/pytorch");
    let seeds = ["legacy-3.pt", "legacy-4.pt", "shard-2.bin", "no-checksums.pt", "tied.bin"];
    let seeds = seeds.map(|name| (name, fs::read(fixtures.join(name)).unwrap()));
    fuzz(&folder("pytorch"), &seeds, 4000, change::bytes, |path| {
        let is_read = |name: &str| !name.starts_with("unsupported");
        let reader = Reader::open(path)?.renamed(|name| is_read(name).then(|| name.to_owned()))?;
        reader.tensors()?.values().try_for_each(|x| x.to_bytes().map(drop))
    });
}

fn exports(folder: &Path) -> Result<Vec<Seed>> {
    let (conv, norm) = (nn::Conv2d::new(2, 4, 3, Conv::new().stride(2))?, nn::BatchNorm::new(4)?);
    let block = nn::TransformerBlock::new(4, 2, 4)?.causal();
    type Function<'a> = &'a dyn Fn(&Tensor) -> Result<Tensor>;
    let functions: [Function<'_>; 5] = [
        &|x| ops::max_pool(&norm.forward(&conv.forward(x)?)?, &Pool::new(2)),
        &|x| grad(x, |x| ops::avg_pool(&conv.forward(x)?, &Pool::new(2))?.sum_all()),
        &|x| block.forward(&x.reshape((x.dim(0)?, 18, 4))?),
        &|x| ops::resize(&ops::pad(x, [[1, 2], [0, 1]], Padding::Reflect)?, 9, Resize::linear()),
        &|x| x.gather(2, &x.argsort(2, true)?)?.cumsum(3)?.slice_by(3, 1.., 2)?.logsumexp(1),
    ];
    let (path, example) = (folder.join("model.onnx"), Tensor::ones([1, 2, 6, 6], DType::F32)?);
    let export = |function| {
        Export::new().save(&path, &example, function)?;
        Ok(("model.onnx", fs::read(&path)?))
    };
    functions.into_iter().map(export).collect()
}

/// `OVERDUB_FUZZ_ONNX` may name a folder of further seeds.
#[test]
fn onnx_models() -> Result<()> {
    let folder = folder("onnx");
    let mut seeds = Generator::new(0).scope(|| exports(&folder))?;
    for entry in
        env::var_os("OVERDUB_FUZZ_ONNX").iter().flat_map(|folder| fs::read_dir(folder).unwrap())
    {
        seeds.push(("model.onnx", fs::read(entry?.path())?));
    }
    fuzz(&folder, &seeds, 3000, protobuf::change, |path| {
        let model = Model::open(path)?;
        for shape in model.inputs().iter().filter_map(|port| port.shape(|_, _| 1)) {
            let len = shape.into_iter().fold(1, usize::saturating_mul);
            ensure!(len <= MAX_INPUT, Invalid, "an input is large");
        }
        let inputs = model.sample_inputs(&[].into())?;
        Runner::new(&model).run(&inputs).and(model.run(&inputs)).map(drop)
    });
    Ok(())
}
