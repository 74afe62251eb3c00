//! The default choice of algorithm: an estimate of each one's time, from the sizes alone.
//!
//! The unit is the time of one vector multiply-add. Loads, stores and caches cost roughly the same
//! multiple of that on every CPU, so one set of constants serves. They were fitted to the timings
//! of `tuning::measure` on thirty layers, which include the benchmark's.

use super::tiled::{Scheme, Tiling};
use super::{Algorithm, Pass, Problem, dots};
use crate::Float;
use crate::gemm::Precision;
use crate::simd::lanes;
use crate::window::Axis;

/// The cost of initialising and storing one vector of a product's sums.
const EPILOGUE: f64 = 6.0;
/// The cost of calling the micro-kernel for one tile of a product.
const CALL: f64 = 72.0;
/// The cost of each vector that an image transform writes, with its reads, for Winograd and FFT.
const WINOGRAD_STORE: f64 = 10.0;
const FOURIER_STORE: f64 = 22.0;
/// The cost of each vector that packing or transforming the weights writes, in long runs.
const WEIGHT_STORE: f64 = 1.15;
/// The cost of setting up the transform of one tile.
const TILE: f64 = 310.0;
/// The cost of moving a vector to and from memory beyond the L2 cache, and that cache's usual size.
const FAR: f64 = 10.5;
const NEAR_BYTES: f64 = (1 << 20) as f64;

pub(super) fn cheapest<T: Float>(
    problem: &Problem,
    pass: Pass,
    candidates: impl Iterator<Item = Algorithm>,
) -> Algorithm {
    let model =
        Model { problem, pass, lanes: lanes::<T>(), vector_bytes: lanes::<T>() * size_of::<T>() };
    let costs = candidates.map(|algorithm| (model.cost::<T>(algorithm), algorithm));
    costs.min_by(|a, b| a.0.total_cmp(&b.0)).map_or(Algorithm::Gemm, |(_, algorithm)| algorithm)
}

struct Model<'a> {
    problem: &'a Problem,
    pass: Pass,
    lanes: usize,
    vector_bytes: usize,
}

impl Model<'_> {
    fn cost<T: Float>(&self, algorithm: Algorithm) -> f64 {
        let problem = self.problem;
        if let Some(problem) = &algorithm.mirror(problem)
            && self.pass != Pass::InputGradient
        {
            let pass = if self.pass == Pass::Forward { Pass::InputGradient } else { self.pass };
            let reflecting = problem.shapes()[1].iter().product::<usize>() as f64;
            // With groups, it can only fold a few channels of each pixel at a time.
            let slowness = if problem.groups == 1 { 1.1 } else { 2.0 };
            return slowness * Model { problem, pass, ..*self }.cost::<T>(Algorithm::Stem)
                + reflecting;
        }
        let (pixels, taps) =
            (problem.output_extent().iter().product::<usize>() as f64, problem.taps() as f64);
        let [sources, destinations] = problem.group_channels(self.pass);
        let direct = match self.pass {
            Pass::WeightGradient => self.product(taps * sources as f64, pixels, destinations),
            _ if algorithm == Algorithm::Taps => {
                let inside: f64 = problem.axes.iter().map(Axis::share_inside).product();
                let tap = self.product(pixels * inside, sources as f64, destinations);
                taps * tap + 2.0 * pixels * self.vectors(destinations) * EPILOGUE
            }
            _ => self.product(pixels, taps * sources as f64, destinations),
        };
        // Products of `bf16`s take half as long. Rounding gives back part of that, and more if few
        // columns share its cost.
        let precision = problem.precision_of::<T>(self.pass, algorithm);
        let rounded = (0.6 + 0.6 / self.vectors(destinations)).min(1.0);
        let direct = direct * if precision == Precision::Bf16 { rounded } else { 1.0 };
        let stored = taps * sources as f64 / precision.terms() as f64;
        let weights = stored * self.vectors(destinations) * problem.groups as f64;
        let direct =
            direct * problem.groups as f64 + weights * (WEIGHT_STORE + self.traffic(weights));
        match (algorithm, algorithm.tiling(problem, self.pass)) {
            (_, Some(tiling)) => self.tiled(tiling),
            (Algorithm::Depthwise, _) => {
                let tap = if self.pass == Pass::WeightGradient { 1.5 } else { 1.2 };
                pixels * self.vectors(problem.groups) * (tap * taps + EPILOGUE)
            }
            (Algorithm::Stem, _) if self.pass == Pass::InputGradient => {
                let (width, channels) = (problem.axes[2].size, problem.group_in());
                let folds = taps / width as f64 * (8.0 + 4.0 * self.vectors(width * channels));
                let product = self.product(pixels, sources as f64, problem.taps() * channels);
                problem.groups as f64 * (product + pixels * (folds + 20.0))
            }
            (Algorithm::Dots, _) if self.pass == Pass::Forward => {
                let ([height, width], len) = (dots::TILE, dots::run_len(problem));
                let (sums, runs) = ((height * width) as f64, taps * sources as f64 / len as f64);
                let tiles =
                    pixels / height as f64 * (problem.groups * destinations.div_ceil(width)) as f64;
                tiles * sums * (runs * (self.vectors(len) + 0.2) + EPILOGUE)
            }
            // `Pointwise` packs its operands task by task, in cache.
            (Algorithm::Pointwise, _) => 0.99 * direct,
            _ => direct,
        }
    }

    fn vectors(&self, channels: usize) -> f64 {
        channels.div_ceil(self.lanes) as f64
    }

    fn product(&self, rows: f64, depth: f64, columns: usize) -> f64 {
        // A tile with few accumulators is limited by its loads, and not by its multiply-adds.
        let vectors = self.vectors(columns);
        let is_half = self.vector_bytes == 64 && 2 * columns <= self.lanes;
        let row = if is_half { 0.8 } else { vectors.max(1.33) };
        let step = rows.max(4.0) * row;
        depth * step
            + rows * vectors * EPILOGUE
            + (rows / 6.0).ceil() * (vectors / 4.0).ceil() * CALL
    }

    fn tiled(&self, tiling: Tiling) -> f64 {
        let problem = self.problem;
        let [sources, destinations] = problem.group_channels(self.pass);
        let (tiles, points, groups) =
            (tiling.tiles() as f64, tiling.points() as f64, problem.groups as f64);
        let [planes, _, width] = problem.axes.map(|axis| axis.size as f64);
        let terms = planes * sources as f64;
        let product = match self.pass {
            Pass::WeightGradient => self.product(terms, tiles, destinations),
            _ => self.product(tiles, terms, destinations),
        };

        // A transform to or from a grid `across` wide writes that many lines of points in its first
        // sweep, and every point in its second.
        let [down, along] = tiling.schemes;
        let is_fourier = [down, along].iter().any(|scheme| matches!(scheme, Scheme::Fourier(_)));
        let store = if is_fourier { FOURIER_STORE } else { WINOGRAD_STORE };
        let both = if down == Scheme::Plain || along == Scheme::Plain {
            0.0
        } else {
            down.points() as f64
        };
        let stores = |across: f64| both * across + points;
        let samples = along.samples() as f64;
        let data =
            planes * (self.vectors(problem.groups * sources) * store * stores(samples) + TILE);
        let results =
            groups * self.vectors(destinations) * store * stores(samples + 1.0 - width) + TILE;
        let kernels = groups * terms * self.vectors(destinations);
        let weights =
            kernels * (stores(width) * WEIGHT_STORE + points * self.traffic(kernels * points));

        let tile = points * groups * (planes * self.vectors(sources) + self.vectors(destinations));
        let block = tile * self.traffic(tiles.min(24.0) * tile);
        groups * points * (product + CALL) + tiles * (data + results + block) + weights
    }

    /// Returns the extra cost per vector when a working set of this many vectors overflows the
    /// cache.
    fn traffic(&self, vectors: f64) -> f64 {
        (1.0 - NEAR_BYTES / (vectors * self.vector_bytes as f64)).max(0.0) * FAR
    }
}
