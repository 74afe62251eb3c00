//! Listing devices, and running on a GPU.

use crate::*;

fn named<'a>(list: &'a Value, name: &str) -> &'a Value {
    list.as_array().unwrap().iter().find(|device| device["name"] == name).unwrap()
}

#[test]
#[cfg(target_os = "linux")]
fn without_a_driver_the_cpu_is_used_and_the_reason_is_told() {
    let project = Project::new();
    fs::create_dir(project.0.path().join("broken")).unwrap();
    for name in ["libcuda.so.1", "libnvrtc.so.12", "libcudnn.so.9"] {
        project.write(&format!("broken/{name}"), b"not a library");
    }
    let run = |line: &str| {
        let mut command = Command::new(OVERDUB);
        command
            .args(line.split(' '))
            .env("VK_ICD_FILENAMES", "none")
            .env("VK_DRIVER_FILES", "none")
            .env("CUDA_VISIBLE_DEVICES", "")
            .env("OVERDUB_CUDA_PATH", "broken");
        project.execute(&mut command)
    };
    let all = run("devices --check --json").json();
    assert!(all[0]["name"] == "cpu" && all[0]["usable"] == true && all[0]["reason"].is_null());
    for (name, cause) in [("cuda:0", "broken/libcuda.so.1 (file too short)"), ("wgpu:0", "install")]
    {
        let device = named(&all, name);
        assert!(
            device["usable"] == false && device["reason"].as_str().unwrap().contains(cause),
            "{device}"
        );
    }
    assert_eq!(
        named(&named(&all, "cuda:0")["libraries"], "cuBLAS")["install"],
        "pip install nvidia-cublas-cu12"
    );
    let text = run("devices").out;
    for part in [
        "\n  cuBLAS: no libcublas.so.* was found; install it with `pip install nvidia-cublas-cu12`\n",
        "broken/libcudnn.so.9 (it lacks libcudnn_graph.so.9)",
        "/broken; OVERDUB_CUDA_PATH",
    ] {
        assert!(text.contains(part), "{text}");
    }
    run("demo --device cuda:0").assert_refused("cuda:0", "it needs NVIDIA's driver");
    assert!(run("train data --out model --epochs 1").err.contains("Training on cpu ("));
    run("demo --device wgpu:0").assert_refused("wgpu:0", "no Vulkan or Metal driver");
}

#[test]
#[ignore = "needs a Vulkan or Metal driver, such as Mesa's lavapipe"]
fn a_model_goes_from_the_cpu_to_a_gpu_and_back() {
    let project = Project::new();
    assert!(named(&project.run("devices --json").json(), "wgpu:0")["usable"] == true);
    for (epochs, device) in [(1, "cpu"), (3, "wgpu:0"), (4, "cpu")] {
        let outcome = project
            .run(&format!("train data --out model --resume --epochs {epochs} --device {device}"));
        let shown = [format!("Training on {device} ("), format!("epoch {epochs}/{epochs}")];
        assert!(
            outcome.status == Some(0) && shown.iter().all(|text| outcome.err.contains(text)),
            "{}",
            outcome.err
        );
    }
    assert!(project.run("evaluate model data --device wgpu:0 --json").json()["accuracy"] == 1.0);
}
