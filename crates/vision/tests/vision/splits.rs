//! Finding the splits that are there, and making the one that isn't.

use serde_json::json;

use crate::*;

#[track_caller]
fn assert_splits(folder: &Folder, expected: [&[&str]; 3]) {
    let data = folder.open();
    assert_eq!(
        [data.train(), data.validation(), data.test()].map(|split| folder.lines(split)),
        expected
    );
}

#[test]
fn class_folders_may_be_wrapped_nested_or_around_their_splits() {
    for photos in [
        ["train/cat/1.jpg", "train/dog/1.jpg", "val/cat/1.jpg", "test/dog/1.jpg"],
        [
            "set/Training/cat/2020/1.jpg",
            "set/Training/dog/1.jpg",
            "set/Validation/cat/1.jpg",
            "set/Testing/dog/1.jpg",
        ],
        [
            "seg_train/seg_train/cat/1.jpg",
            "seg_train/seg_train/dog/1.jpg",
            "valid/cat/1.jpg",
            "seg_test/seg_test/dog/1.jpg",
        ],
        ["cat/train/1.jpg", "dog/train/1.jpg", "cat/dev/1.jpg", "dog/test/1.jpg"],
        ["cat/1.jpg", "dog/1.jpg", "val/cat/1.jpg", "test/dog/1.jpg"],
    ] {
        let [a, b, c, d] =
            [0, 1, 2, 3].map(|which| format!("{} {}", photos[which], ["cat", "dog"][which % 2]));
        assert_splits(Folder::new().photos(&photos.join(", ")), [&[&a, &b], &[&c], &[&d]]);
    }
}

#[test]
fn a_train_can_be_a_class() {
    assert_splits(
        Folder::new().photos("bus/1.jpg, train/1.jpg"),
        [&["bus/1.jpg bus", "train/1.jpg train"], &[], &[]],
    );
    let folder = Folder::new();
    folder.photos("train/bus/1.jpg, train/train/1.jpg, test/train/1.jpg, unsorted/1.jpg");
    assert_splits(
        &folder,
        [&["train/bus/1.jpg bus", "train/train/1.jpg train"], &[], &["test/train/1.jpg train"]],
    );
    assert_notices(&folder.open(), &[("unsorted/1.jpg", "none of the splits")]);
}

#[test]
fn splits_come_from_lists_columns_and_the_names_of_files() {
    let expected: [&[&str]; 3] =
        [&["p/a.jpg cat 1 2 3 4"], &["p/b.jpg cat 1 2 3 4"], &["p/c.jpg cat 1 2 3 4"]];
    let photos = || {
        let folder = Folder::new();
        folder.photos("p/a.jpg, p/b.jpg, p/c.jpg");
        folder
    };
    let (lists, column, names) = (photos(), photos(), photos());
    let mut table = "file,set,label,x1,y1,x2,y2\n".to_owned();
    for (photo, split) in [("a", "train"), ("b", "val"), ("c", "test")] {
        lists.write(
            &format!("Annotations/{photo}.xml"),
            voc([200, 100], &[("cat", [1., 2., 3., 4.])]),
        );
        lists.write(&format!("ImageSets/Main/{split}.txt"), format!("{photo}\r\n"));
        table += &format!("{photo}.jpg,{},cat,1,2,3,4\n", split.to_uppercase());
        let coco = json!({
            "images": [{ "id": 1, "file_name": format!("{photo}.jpg") }],
            "annotations": [{ "image_id": 1, "category_id": 1, "bbox": [1, 2, 2, 2] }],
            "categories": [{ "id": 1, "name": "cat" }],
        });
        names.write(&format!("annotations/instances_{split}2017.json"), coco.to_string());
    }
    lists
        .write("ImageSets/Main/trainval.txt", "a\nb")
        .write("ImageSets/Main/cat_test.txt", "a 1")
        .write("ImageSets/Layout/test.txt", "a");
    column.write("test.csv", table);
    [lists, column, names].iter().for_each(|folder| assert_splits(folder, expected));
}

#[test]
fn yolo_labels_go_with_the_photo_of_their_own_split() {
    for pattern in ["SPLIT/KIND", "KIND/SPLIT"] {
        let (folder, place) =
            (Folder::new(), |kind, split| pattern.replace("KIND", kind).replace("SPLIT", split));
        for (class, split) in ["train", "valid"].into_iter().enumerate() {
            folder
                .photos(&format!("{}/1.jpg", place("images", split)))
                .write(&format!("{}/1.txt", place("labels", split)), format!("{class} .5 .5 1 1"));
        }
        let [a, b] = [("train", 0), ("valid", 1)]
            .map(|(split, class)| format!("{}/1.jpg {class} 0 0 200 100", place("images", split)));
        assert_splits(&folder, [&[&a], &[&b], &[]]);
    }
}

#[test]
fn a_photo_that_is_listed_for_two_splits_is_not_trained_on() {
    let folder = Folder::new();
    folder
        .photos("a.jpg, b.jpg")
        .write("train.csv", "a.jpg,cat\nb.jpg,dog")
        .write("test.csv", "b.jpg,dog");
    assert_splits(&folder, [&["a.jpg cat"], &[], &["b.jpg dog"]]);
    assert_notices(&folder.open(), &[("b.jpg", "only in the test split")]);
}

#[test]
fn a_tenth_of_each_class_is_held_out_the_same_each_time_but_not_for_scoring() {
    let folder = Folder::new();
    for (class, count) in [("common", 50), ("rare", 4), ("single", 1)] {
        (0..count).for_each(|number| _ = folder.photos(&format!("{class}/{number}.png")));
    }
    let [data, again] = [folder.open(), folder.open()];
    let labels =
        Vec::from_iter(data.validation().unwrap().examples().filter_map(|example| example.label()));
    assert_eq!(labels, ["common", "common", "common", "common", "common", "rare"]);
    assert_eq!(folder.lines(data.validation()), folder.lines(again.validation()));
    assert!(
        data.train().unwrap().len() == 49
            && folder.read().windows(2).all(|pair| pair[0] != pair[1])
    );
    assert!(data.to_string().contains("  rare             3           1\n"), "{data}");
    assert_eq!(Dataset::options().for_scoring().open(folder.root()).unwrap().scored().len(), 55);
}

#[test]
fn photos_that_are_scored_are_called_training_photos_only_if_the_data_says_so() {
    let cases = [
        ("test_labels.csv", "test"),
        ("val_labels.csv", "validation"),
        ("train_labels.csv", "training"),
        ("labels.csv", "test"),
    ];
    for (labels, heading) in cases {
        let folder = Folder::new();
        folder.photos("a.jpg, b.jpg").write(labels, "a.jpg,cat\nb.jpg,dog");
        let options = Dataset::options().labels(labels);
        let scored = options.clone().for_scoring().open(folder.root()).unwrap();
        assert_eq!(scored.to_string().lines().nth(1).map(str::trim), Some(heading), "{scored}");
        assert_eq!(scored.scored().len(), 2);
        // One file for everything is trained on, whatever it is called.
        assert_eq!(options.open(folder.root()).unwrap().train().unwrap().len(), 2);
    }
}
