//! A depthwise convolution together with the 1×1 convolutions before and after it, as in the blocks of
//! mobile networks.
//!
//! Between those layers an image has several times as many channels as outside them. Here it never
//! leaves the cache: a task *expands* a few lines to a chunk of channels, filters that chunk, and once
//! it has all of its channels, *projects* those lines to the output.

mod strip;
mod task;

use std::ops::Range;

use super::{Algorithm, Filter, Pass, Problem};
use crate::error::{check_len, ensure};
use crate::gemm::{Output, Precision, panel_width};
use crate::reduce::sum_of_shares;
use crate::subnormal::without_subnormals;
use crate::threads::{self, GRAIN, split};
use crate::window::Axis;
use crate::{Buffer, Epilogue, Result};
use task::{Layers, Packed};

/// One convolution, with its weights and what follows it.
#[derive(Clone, Copy, Debug)]
pub struct Layer<'a> {
    /// Its sizes.
    pub problem: &'a Problem,
    /// Its weights.
    pub filter: &'a Filter<'a, f32>,
    /// Only a projection's may have a residual.
    pub epilogue: Epilogue<'a, f32>,
}

/// Whether [`forward`] takes layers of these sizes.
pub fn accepts([expand, depthwise, project]: [Option<&Problem>; 3]) -> bool {
    let Some(depthwise @ &Problem { axes: [depth, height, width], groups, .. }) = depthwise else {
        return false;
    };
    let meets_input = |axis: Axis| axis.before.max(axis.after) <= (axis.size - 1) * axis.dilation;
    Algorithm::Depthwise.accepts(depthwise)
        && [depth.size, depth.stride, depth.output] == [1, 1, depth.input]
        && strip::has_kernel(width)
        && meets_input(width)
        && meets_input(height)
        && expand.into_iter().chain(project).all(|problem| Algorithm::Pointwise.accepts(problem))
        && expand.is_none_or(|expand| expand.out_channels == groups)
        && project.is_none_or(|project| project.in_channels == groups)
}

/// Runs an expansion, a depthwise convolution and a projection. The first and the last are optional.
pub fn forward(input: &[f32], layers: [Option<Layer<'_>>; 3], output: &mut [f32]) -> Result<()> {
    check(input, layers, output)?;
    let ([expand, Some(depthwise), project], false) = (layers, output.is_empty()) else {
        return Ok(());
    };
    let (problem, last) = (depthwise.problem, project.unwrap_or(depthwise));
    let (chunk, mut flushed) = (strip::chunk(), Buffer::default());
    let layers = Layers {
        input: without_subnormals(input, &mut flushed)?,
        problem,
        chunk,
        expand: expand.map(|layer| layer.packed(layer.problem.precision)).transpose()?,
        depthwise: depthwise.packed(Precision::Full)?,
        project: project.map(|layer| layer.packed(layer.problem.precision)).transpose()?,
    };

    let multiplies = expand.into_iter().chain(project).map(|layer| layer.problem.multiplies());
    let tasks =
        threads::tasks_for(multiplies.fold(2 * problem.multiplies(), usize::saturating_add));
    let (bands, channels) = shares(problem, tasks);
    let (width, columns) = (problem.axes[2].output, last.problem.out_channels);
    let pixels = bands.iter().map(|band| band.start * width..band.end * width);
    let run = |pieces: Vec<(Range<usize>, Range<usize>, Output<'_, f32>)>| {
        threads::try_for_each(pieces.into_iter(), |scratch, (lines, channels, output)| {
            layers.run(lines, channels, output, scratch)
        })
    };
    if project.is_none() || channels.len() == 1 {
        let places =
            if project.is_none() { channels.clone() } else { Vec::from_iter(split(columns, 1, 1)) };
        let pieces =
            Output::with_epilogue(output, columns, &last.epilogue).grid(pixels, places.into_iter());
        let pieces = pieces.into_iter().zip(channels.iter().cycle());
        return run(pieces
            .map(|(piece, channels)| (bands[piece.band].clone(), channels.clone(), piece.output))
            .collect());
    }

    // Each part of the channels gives a share of the projection's sums.
    let len = output.len();
    sum_of_shares(channels.len(), output, |shares| {
        let mut all = Vec::new();
        for (share, channels) in shares.chunks_mut(len).zip(&channels) {
            let pieces = Output::new(share, columns).grid(pixels.clone(), split(columns, 1, 1));
            all.extend(
                pieces
                    .into_iter()
                    .map(|piece| (bands[piece.band].clone(), channels.clone(), piece.output)),
            );
        }
        run(all)
    })?;
    let rows = split(len / columns, 1, len / GRAIN);
    let pieces =
        Output::with_epilogue(output, columns, &last.epilogue).grid(rows, split(columns, 1, 1));
    threads::for_each(pieces.into_iter(), |mut piece| piece.output.apply_epilogue());
    Ok(())
}

fn check(input: &[f32], layers: [Option<Layer<'_>>; 3], output: &[f32]) -> Result<()> {
    let problems = layers.map(|layer| Some(layer?.problem));
    ensure!(accepts(problems), "these layers aren't a separable convolution");
    let mut len = input.len();
    for (index, layer) in layers.into_iter().enumerate() {
        let Some(Layer { problem, filter, epilogue }) = layer else { continue };
        ensure!(index == 2 || epilogue.residual.is_none(), "only a projection can add a residual");
        let [inputs, weights, outputs] = problem.shapes();
        check_len("a layer's input", len, &inputs)?;
        check_len("a layer's weights", filter.weights().len(), &weights)?;
        len = outputs.iter().product();
        epilogue.check(problem.out_channels, len)?;
    }
    check_len("the output", output.len(), &[len])
}

/// Divides the work into bands of output lines, which are counted over all images, and ranges of the
/// depthwise layer's channels.
///
/// Each band reads all of the weights, and expands the lines that it shares with its neighbours again.
/// So small images are divided by channels instead.
fn shares(problem: &Problem, tasks: usize) -> (Vec<Range<usize>>, Vec<Range<usize>>) {
    const MIN_PIXELS: usize = 192;
    const MIN_LINES: usize = 12;
    let ([batch, depth, height, width], threads) =
        (problem.output_extent(), threads::count().min(tasks));
    let (lines, least) = (batch * depth * height, MIN_LINES.max(MIN_PIXELS.div_ceil(width)));
    let bands = threads::fitting((lines / least).min(tasks), threads);
    let unit = if batch * depth >= bands { height } else { 1 };
    let channels = split(problem.groups, panel_width::<f32>(), threads.div_ceil(bands));
    (split(lines, unit, bands).collect(), channels.collect())
}

impl<'a> Layer<'a> {
    /// Packs the weights as a matrix. A depthwise layer's has a row for each tap.
    fn packed(self, precision: Precision) -> Result<Packed<'a>> {
        let Self { problem, filter, epilogue } = self;
        let (packing, weights) = filter.as_packed_matrix(problem, Pass::Forward, precision)?;
        Ok(Packed { packing, weights, epilogue })
    }
}
