//! Listing devices, and running on a GPU.

use crate::*;

#[test]
#[cfg(target_os = "linux")]
fn without_a_driver_the_cpu_is_used_and_the_reason_is_told() {
    let project = Project::new();
    let run = |line: &str| {
        let mut command = Command::new(OVERDUB);
        command
            .args(line.split(' '))
            .env("VK_ICD_FILENAMES", "none")
            .env("VK_DRIVER_FILES", "none");
        project.execute(&mut command)
    };
    let all = run("devices --check --json").json();
    assert!(all[0]["name"] == "cpu" && all[0]["usable"] == true && all[0]["reason"].is_null());
    assert!(all[1]["name"] == "wgpu:0" && all[1]["usable"] == false, "{all}");
    assert!(all[1]["reason"].as_str().unwrap().contains("install"));
    assert!(run("train data --out model --epochs 1").err.contains("Training on cpu ("));
    run("demo --device wgpu:0").assert_refused("wgpu:0", "no Vulkan or Metal driver");
}

#[test]
#[ignore = "needs a Vulkan or Metal driver, such as Mesa's lavapipe"]
fn a_model_goes_from_the_cpu_to_a_gpu_and_back() {
    let project = Project::new();
    assert!(project.run("devices --json").json()[1]["usable"] == true);
    for (epochs, device) in [(1, "cpu"), (3, "wgpu:0"), (4, "cpu")] {
        let outcome = project
            .run(&format!("train data --out model --resume --epochs {epochs} --device {device}"));
        let shown = [format!("Training on {device} ("), format!("epoch {epochs}/{epochs}")];
        assert!(
            outcome.status == Some(0) && shown.iter().all(|own| outcome.err.contains(own)),
            "{}",
            outcome.err
        );
    }
    assert!(project.run("evaluate model data --device wgpu:0 --json").json()["accuracy"] == 1.0);
}
