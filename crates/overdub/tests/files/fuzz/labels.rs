//! Data sets: IDX files, and each form of annotation.

use std::fs;

use image::{Rgb, RgbImage};
use overdub::ensure;
use overdub::vision::{Bounds, Dataset, Model};

use super::{Seed, change, folder, fuzz};
use crate::{stored, stored_model};

const SIZE: [u32; 2] = [40, 30];

#[test]
fn idx_files() {
    let (folder, model) = (folder("idx"), tempfile::NamedTempFile::new().unwrap());
    fs::write(&model, stored_model("small-cnn")).unwrap();
    let model = Model::open(model).unwrap();
    let seeds = ["train-images-idx3-ubyte", "train-labels-idx1-ubyte"]
        .map(|name| (name, fs::read(stored("bands").join(name)).unwrap()));
    // The header is the first 16 bytes at most.
    let change = |random: &mut fastrand::Rng, file: &[u8]| {
        let (start, rest) = file.split_at([file.len().min(16), file.len()][random.usize(..2)]);
        [&change::bytes(random, start), rest].concat()
    };
    fuzz(&folder, &seeds, 500, change, |_| {
        model.evaluate(Dataset::open(&folder)?.scored()).map(|scores| drop(scores.to_string()))
    });
}

/// Whatever is read must be boxes inside their photos. A file that draws a notice counts as refused.
fn fuzz_annotations(test: &str, seeds: &[(&'static str, &str)]) {
    let folder = folder(test);
    for (name, shade) in [("a.png", 0), ("b.png", 100), ("c.png", 200)] {
        RgbImage::from_pixel(SIZE[0], SIZE[1], Rgb([shade; 3])).save(folder.join(name)).unwrap();
    }
    let seeds: Vec<Seed> = seeds.iter().map(|&(name, text)| (name, text.into())).collect();
    fuzz(&folder, &seeds, 400, change::text, |_| {
        let data = Dataset::open(&folder)?;
        let splits = [data.train(), data.validation(), data.test()].into_iter().flatten();
        for example in splits.flat_map(|split| split.examples()) {
            for (_, bounds @ Bounds { xmin, ymin, xmax, ymax }) in example.boxes() {
                let is_inside = |low, high, side| 0.0 <= low && low < high && high <= side as f32;
                assert!(
                    is_inside(xmin, xmax, SIZE[0]) && is_inside(ymin, ymax, SIZE[1]),
                    "{bounds:?}"
                );
            }
        }
        let account = data.to_string();
        ensure!(data.notices().is_empty(), Format, "{account}");
        Ok(())
    });
}

#[test]
fn pascal_voc() {
    let xml = "<?xml version=\"1.0\"?><annotation><filename>a.png</filename>\
        <size><width>40</width><height>30</height></size>\
        <object><name>cat &amp; <![CDATA[dog]]></name><difficult>0</difficult>\
        <bndbox><xmin>1</xmin><ymin>2</ymin><xmax>20</xmax><ymax>25.5</ymax></bndbox></object></annotation>";
    let lists = [("ImageSets/Main/train.txt", "a\nb\n"), ("ImageSets/Main/val.txt", "c 1\n")];
    fuzz_annotations(
        "voc",
        &[&["a.xml", "b.xml", "c.xml"].map(|name| (name, xml))[..], &lists].concat(),
    );
}

#[test]
fn coco() {
    let json = r#"{"images": [{"id": 1, "file_name": "a.png", "width": 40, "height": 30},
        {"id": 2, "file_name": "b.png", "width": 40, "height": 30}, {"id": "3", "file_name": "c.png"}],
        "annotations": [{"image_id": 1, "category_id": 1, "bbox": [1, 2, 10, 20.5], "iscrowd": 0},
        {"image_id": 2, "category_id": 2, "bbox": [4, 4, 30, 20], "iscrowd": 1}],
        "categories": [{"id": 1, "name": "cat"}, {"id": 2, "name": "dog"}]}"#;
    fuzz_annotations("coco", &[("labels.json", json)]);
}

#[test]
fn create_ml() {
    let json = r#"[{"image": "a.png", "annotations": [{"label": "cat", "coordinates":
        {"x": 20, "y": 15, "width": 10, "height": 8.5}}]}, {"image": "b.png", "annotations": []},
        {"image": "c.png", "annotations": []}]"#;
    fuzz_annotations("createml", &[("labels.json", json)]);
}

#[test]
fn yolo() {
    let seeds = [
        ("data.yaml", "nc: 2\nbase: &base [1, 2]\ncopy: *base\nnames:\n  0: cat\n  1: 'dog'\n"),
        ("a.txt", "0 0.5 0.5 0.25 0.25\n1 0.3 0.3 0.1 0.1 0.9\n"),
        ("b.txt", "1 0.1 0.1 0.6 0.1 0.6 0.7\n"),
        ("c.txt", "0 0.5 0.5 1 1\n"),
    ];
    fuzz_annotations("yolo", &seeds);
}

#[test]
fn tables() {
    let boxes = "file,width,height,label,xmin,ymin,xmax,ymax,split\na.png,40,30,cat,1,2,20,25.5,train\n\
        b.png,40,30,\"dog\",4,4,9,9,test\nc.png,40,30,,,,,,train\n";
    let shares = "image;class;x_center;y_center;width;height\na;cat;0,5;0,5;0,2;0,2\nb;dog;0,5;0,5;1;1\nc;;;;;\n";
    let classes = "a.png\tcat\nb.png\tdog\nc.png\tcat\n";
    let one_hot = "filename, cat, dog\na.png, 1, 0\nb.png, 0, 1\nc.png, 1, 0\n";
    for (test, table) in
        [("boxes", boxes), ("shares", shares), ("classes", classes), ("one-hot", one_hot)]
    {
        fuzz_annotations(test, &[("labels.csv", table)]);
    }
}
