//! Finds the edges of an image with the kernels alone, and shows that every algorithm agrees.
//!
//! Run it with `cargo run --release -p overdub-kernels --example edges`.

use overdub_kernels::Epilogue;
use overdub_kernels::conv::{self, Filter, Problem};
use overdub_kernels::{Result, Window, instruction_set, pool};

const SIDE: usize = 64;

fn main() -> Result<()> {
    let is_in_disc =
        |x: usize, y: usize| x.abs_diff(SIDE / 2).pow(2) + y.abs_diff(SIDE / 2).pow(2) < 500;
    let image: Vec<f32> =
        (0..SIDE * SIDE).map(|i| f32::from(is_in_disc(i % SIDE, i / SIDE))).collect();

    // Sobel's two kernels, as `[height, width, 1 input channel, 2 output channels]`.
    let across = [-1.0, 0.0, 1.0, -2.0, 0.0, 2.0, -1.0, 0.0, 1.0];
    let weights: Vec<f32> =
        (0..9).flat_map(|tap| [across[tap], across[tap % 3 * 3 + tap / 3]]).collect();
    // A kept filter packs its weights on the first call, and reuses that on later ones.
    let filter = Filter::kept(&weights)?;

    let problem = Problem::new(1, [1, 2], 1, &[Window::new(SIDE, 3).padding(1, 1); 2])?;
    let mut slopes = vec![0.0; SIDE * SIDE * 2];
    let chosen = conv::forward(&problem, &image, &filter, Epilogue::default(), &mut slopes)?;
    println!("{problem}: {chosen} on {}", instruction_set());

    let mut other = slopes.clone();
    for algorithm in problem.algorithms() {
        conv::forward(
            &problem.clone().force(algorithm)?,
            &image,
            &filter,
            Epilogue::default(),
            &mut other,
        )?;
        let difference = other.iter().zip(&slopes).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max);
        println!("{algorithm:>10} differs by {difference:.1e}");
    }

    // A character is about twice as tall as it is wide.
    let steepness: Vec<f32> = slopes.chunks(2).map(|slope| slope[0].hypot(slope[1])).collect();
    let cells = pool::Problem::new(
        1,
        1,
        &[Window::new(SIDE, 4).stride(4), Window::new(SIDE, 2).stride(2)],
    )?;
    let mut picture = vec![0.0; SIDE / 4 * SIDE / 2];
    pool::max(&cells, &steepness, &mut picture)?;
    for line in picture.chunks(SIDE / 2) {
        println!(
            "{}",
            line.iter().map(|&edge| if edge > 2.0 { '#' } else { '.' }).collect::<String>()
        );
    }
    Ok(())
}
