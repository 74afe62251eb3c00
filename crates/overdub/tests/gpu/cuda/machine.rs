//! A machine with simulated NVIDIA libraries, which are built from `simulator/`.

use std::cell::OnceCell;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{LazyLock, Mutex};
use std::{env, fs};

use overdub::Result;
use tempfile::TempDir;

use super::{downloaded, try_in_child};

const SOURCES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/gpu/cuda/simulator");
const CUDNN: &[&str] = &["cudnn.o", "convolution.o", "graph.o", "operations.o"];

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

fn output(command: &mut Command) -> String {
    let output = command.output().expect("g++ is installed");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn compiler(folder: &Path) -> Command {
    let mut command = Command::new("g++");
    command.current_dir(folder).args(["-std=c++17", "-O1", "-fPIC", "-fsanitize=address", "-w"]);
    command
}

/// The folder of the compiled sources, which lasts as long as they are the same.
static BUILT: LazyLock<PathBuf> = LazyLock::new(|| {
    let mut sources =
        Vec::from_iter(fs::read_dir(SOURCES).unwrap().map(|entry| entry.unwrap().path()));
    sources.sort();
    let name = format!(
        "cuda-{:x}",
        hash(Vec::from_iter(sources.iter().map(|source| fs::read(source).unwrap())))
    );
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    if !folder.join("libsimulator.so").exists() {
        fs::create_dir_all(folder.join("kernels")).unwrap();
        let wheels = ["cuda12", "cudnn9-cuda12", "nccl-cuda11"]
            .map(|wheel| fs::read_dir(downloaded(wheel).join("nvidia")).unwrap());
        let includes = wheels
            .into_iter()
            .flatten()
            .map(|entry| entry.unwrap().path().join("include"))
            .filter(|folder| folder.is_dir())
            .map(|folder| format!("-I{}", folder.display()));
        let sources = sources.iter().filter(|source| {
            source.extension() == Some("cc".as_ref()) && !source.ends_with("version.cc")
        });
        output(
            compiler(&folder)
                .args(includes)
                .arg(format!("-DSOURCES=\"{SOURCES}\""))
                .arg("-c")
                .args(sources),
        );
        output(compiler(&folder).args([
            "-shared",
            "state.o",
            "host.o",
            "instructions.o",
            "-o",
            "libsimulator.so",
        ]));
    }
    folder
});

/// One library's file.
#[derive(Clone, Hash)]
struct File {
    name: String,
    objects: &'static [&'static str],
    /// As 100 × major + minor.
    version: u32,
    cuda: u32,
    hidden: Vec<&'static str>,
}

impl File {
    fn linked(&self) -> PathBuf {
        static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
        let (path, _guard) =
            (BUILT.join(format!("{:x}.so", hash(self))), ONE_AT_A_TIME.lock().unwrap());
        if !path.exists() {
            let hidden =
                String::from_iter(self.hidden.iter().map(|command| format!("{command}; ")));
            fs::write(BUILT.join("exports"), format!("{{ local: unused; {hidden}}};")).unwrap();
            let is_part = self.name.starts_with("libcudnn_") && self.objects.is_empty();
            output(
                compiler(&BUILT)
                    .args([format!("-DVERSION={}", self.version), format!("-DCUDA={}", self.cuda)])
                    .args(is_part.then_some("-DTELLS_VERSIONS"))
                    .args([
                        "-shared",
                        &format!("-Wl,-soname,{},--version-script=exports", self.name),
                    ])
                    .args([Path::new(SOURCES).join("version.cc"), BUILT.join("libsimulator.so")])
                    .args(self.objects)
                    .arg("-o")
                    .arg(&path),
            );
        }
        path
    }
}

/// Its libraries are in the folders `a` and `b`, which are searched in that order. It has one GPU, of
/// generation 9.0 and with 4 GiB.
#[derive(Default)]
pub(super) struct Machine {
    files: Vec<(&'static str, File)>,
    cut_short: Vec<&'static str>,
    settings: Vec<(&'static str, &'static str)>,
    home: OnceCell<TempDir>,
}

/// How a file's name ends: before CUDA 10, with its minor version too.
fn ending(version: u32) -> String {
    if version < 1000 { format!("9.{}", version % 100) } else { (version / 100).to_string() }
}

impl Machine {
    fn with(
        mut self,
        folder: &'static str,
        name: String,
        objects: &'static [&'static str],
        [version, cuda]: [u32; 2],
    ) -> Self {
        self.files.push((folder, File { name, objects, version, cuda, hidden: Vec::new() }));
        self
    }

    pub(super) fn driver(version: u32) -> Self {
        Self::default().with("a", "libcuda.so.1".into(), &["driver.o"], [version, 0])
    }

    /// CUDA 12.4 with cuDNN 9.29.
    pub(super) fn whole() -> Self {
        Self::without_cudnn().cudnn("a", 929, 12)
    }

    /// CUDA 12.4, with cuBLAS.
    pub(super) fn without_cudnn() -> Self {
        Self::driver(1204).nvrtc("a", 1204).cublas("a", 1204)
    }

    /// CUDA 12.4 with the JIT install of cuDNN 9.29. Only its main file exports the legacy API.
    pub(super) fn jit() -> Self {
        Self::without_cudnn()
            .with("a", "libcudnn.so.9".into(), CUDNN, [929, 12])
            .with("a", "libcudnn_graph.so.9".into(), CUDNN, [929, 12])
            .with("a", "libcudnn_engines_runtime_compiled.so.9".into(), &[], [929, 12])
            .hiding("libcudnn_graph.", "*Tensor* *Filter* *Convolution* *VersionCheck")
    }

    pub(super) fn nvrtc(self, folder: &'static str, version: u32) -> Self {
        let suffix = match version / 100 {
            11 => "11.2".into(),
            10 => format!("10.{}", version % 100),
            _ => ending(version),
        };
        let builtins = format!("libnvrtc-builtins.so.{}.{}", version / 100, version % 100);
        self.with(folder, format!("libnvrtc.so.{suffix}"), &["nvrtc.o"], [version, 0]).with(
            folder,
            builtins,
            &[],
            [0; 2],
        )
    }

    pub(super) fn cublas(self, folder: &'static str, version: u32) -> Self {
        let [main, second] =
            ["", "Lt"].map(|suffix| format!("libcublas{suffix}.so.{}", ending(version)));
        let machine = self.with(folder, main, &["cublas.o"], [version, 0]);
        if version < 1000 {
            machine
        } else {
            machine.with(folder, second, &["cublaslt.o"], [version, 0])
        }
    }

    pub(super) fn cudnn(self, folder: &'static str, version: u32, cuda: u32) -> Self {
        let (major, versions) = (version / 100, [version, cuda]);
        let parts = match major {
            7 => "",
            8 => "ops_infer ops_train cnn_infer cnn_train",
            _ => "graph ops cnn heuristic engines_precompiled engines_runtime_compiled",
        };
        let mut machine = self.with(folder, format!("libcudnn.so.{major}"), CUDNN, versions);
        let (_, main) = machine.files.last_mut().unwrap();
        main.hidden
            .extend(["cudnnOpsVersionCheck", "cudnnCnnVersionCheck"].iter().filter(|_| major < 9));
        main.hidden.extend((major < 8).then_some("cudnnBackend*"));
        let with_part = |machine: Self, part| {
            machine.with(folder, format!("libcudnn_{part}.so.{major}"), &[], versions)
        };
        parts.split_whitespace().fold(machine, with_part)
    }

    pub(super) fn nccl(self, version: u32) -> Self {
        self.with("a", "libnccl.so.2".into(), &["nccl.o"], [version, 0])
    }

    /// It is taken from the first folder that has it.
    pub(super) fn without(mut self, name: &str) -> Self {
        self.files.remove(self.files.iter().position(|(_, file)| file.name == name).unwrap());
        self
    }

    pub(super) fn cutting_short(mut self, name: &'static str) -> Self {
        self.cut_short.push(name);
        self
    }

    /// The symbols may have wildcards.
    pub(super) fn hiding(mut self, library: &str, symbols: &'static str) -> Self {
        let (_, file) =
            self.files.iter_mut().find(|(_, file)| file.name.starts_with(library)).unwrap();
        file.hidden.extend(symbols.split(' '));
        self
    }

    /// One of the simulator's settings.
    pub(super) fn set(mut self, name: &'static str, value: &'static str) -> Self {
        self.settings.push((name, value));
        self
    }

    fn install(&self) -> TempDir {
        let home = tempfile::tempdir().unwrap();
        for (folder, file) in &self.files {
            let bytes = fs::read(file.linked()).unwrap();
            let len = if self.cut_short.contains(&&*file.name) { 4096 } else { bytes.len() };
            fs::create_dir_all(home.path().join(folder)).unwrap();
            fs::write(home.path().join(folder).join(&file.name), &bytes[..len]).unwrap();
        }
        home
    }

    /// Runs `body` in a process on the machine, under AddressSanitizer. The next has the same cache folder.
    pub(super) fn try_run(&self, body: impl FnOnce() -> Result<()>) -> Result<(), String> {
        let prepare = |command: &mut Command| {
            let home = self.home.get_or_init(|| self.install()).path();
            let settings =
                [&[("GPUS", "90"), ("MEMORY", "4294967296")], &self.settings[..]].concat();
            fs::write(home.join("log"), "").unwrap();
            command
                .envs(settings.iter().map(|(name, value)| (format!("SIMULATED_{name}"), value)))
                .env("SIMULATED_LOG", home.join("log"))
                .env("SIMULATED_KERNELS", BUILT.join("kernels"))
                .env(
                    "OVERDUB_CUDA_PATH",
                    env::join_paths(["a", "b"].map(|folder| home.join(folder))).unwrap(),
                )
                .env("OVERDUB_CACHE_DIR", home.join("cache"))
                .env(
                    "LD_PRELOAD",
                    output(Command::new("g++").arg("-print-file-name=libasan.so")).trim(),
                )
                .env("ASAN_OPTIONS", "detect_leaks=0:detect_odr_violation=0:malloc_context_size=0");
        };
        try_in_child(prepare, body)
    }

    #[track_caller]
    pub(super) fn run(&self, body: impl FnOnce() -> Result<()>) {
        if let Err(failure) = self.try_run(body) {
            panic!("{failure}");
        }
    }
}

/// The simulated functions that were called, each with any details.
pub(super) struct Calls(Vec<String>);

impl Calls {
    /// Those since this was last asked.
    pub(super) fn take() -> Self {
        let path = env::var_os("SIMULATED_LOG").unwrap();
        let all =
            fs::read_to_string(&path).unwrap().lines().map(|line| line.trim_end().into()).collect();
        fs::write(path, "").unwrap();
        Self(all)
    }

    /// Those that `body` makes.
    pub(super) fn of<R>(body: impl FnOnce() -> Result<R>) -> Result<Self> {
        Self::take();
        body().map(|_| Self::take())
    }

    pub(super) fn starting(&self, start: &str) -> Vec<&str> {
        self.0.iter().map(|line| &**line).filter(|line| line.starts_with(start)).collect()
    }

    /// Returns the rest of each line that has this start.
    pub(super) fn details(&self, start: &str) -> Vec<&str> {
        self.0.iter().filter_map(|line| line.strip_prefix(start)).collect()
    }

    pub(super) fn count(&self, start: &str) -> usize {
        self.starting(start).len()
    }
}
