//! The No-U-Turn sampler (Hoffman and Gelman, 2014), with multinomial choices along its trajectory (Betancourt,
//! 2017). Its step and a diagonal mass are adapted while it warms up.

use overdub_core::{Error, ErrorKind, Result};
use rand::{Rng, RngExt};
use rand_distr::StandardNormal;

use super::ATTEMPTS;
use super::unconstrained::Density;
use crate::host::moments;

const MAX_DOUBLINGS: u32 = 10;
/// An error in the energy beyond this is a divergence.
const MAX_ERROR: f64 = 1000.0;
const ACCEPTANCE: f64 = 0.85;
/// The shares of the warm-up at which windows for estimating the mass begin and end.
const WINDOWS: [f64; 5] = [0.1, 0.15, 0.25, 0.45, 0.9];

#[derive(Clone)]
struct Point {
    position: Vec<f64>,
    momentum: Vec<f64>,
    log_density: f64,
    gradient: Vec<f64>,
}

/// Part of a trajectory.
struct Tree {
    /// The two end points, starting with the one that the tree was grown from.
    ends: [Point; 2],
    choice: Point,
    log_weight: f64,
    momentum_sum: Vec<f64>,
}

/// One draw's trajectory.
struct Walk<'a, F, G> {
    density: &'a Density<'a, F>,
    random: &'a mut G,
    /// The inverse of the mass.
    variances: &'a [f64],
    first_energy: f64,
    /// The sum of the steps' acceptance probabilities, and the number of steps.
    acceptance: (f64, f64),
    has_diverged: bool,
}

fn log_sum(a: f64, b: f64) -> f64 {
    a.max(b) + (-(a - b).abs()).exp().ln_1p()
}

fn plus(a: &[f64], factor: f64, b: &[f64]) -> Vec<f64> {
    a.iter().zip(b).map(|(a, b)| a + factor * b).collect()
}

impl<R, F: Fn() -> Result<R>, G: Rng> Walk<'_, F, G> {
    fn dot(&self, a: &[f64], b: &[f64]) -> f64 {
        a.iter().zip(b).zip(self.variances).map(|((a, b), variance)| a * b * variance).sum()
    }

    fn energy(&self, point: &Point) -> f64 {
        0.5 * self.dot(&point.momentum, &point.momentum) - point.log_density
    }

    fn leapfrog(&self, from: &Point, step: f64) -> Result<Point> {
        let halfway = plus(&from.momentum, step / 2.0, &from.gradient);
        let velocity = Vec::from_iter(
            halfway.iter().zip(self.variances).map(|(momentum, variance)| momentum * variance),
        );
        let position = plus(&from.position, step, &velocity);
        let (log_density, gradient) = self.density.at(&position)?;
        Ok(Point {
            momentum: plus(&halfway, step / 2.0, &gradient),
            position,
            log_density,
            gradient,
        })
    }

    /// Whether a trajectory turns back, as a whole or across the seam between these two halves.
    fn turns(&self, a: &Tree, b: &Tree) -> bool {
        let spans = [
            (&a.ends[0], &b.ends[1], plus(&a.momentum_sum, 1.0, &b.momentum_sum)),
            (&a.ends[0], &b.ends[0], plus(&a.momentum_sum, 1.0, &b.ends[0].momentum)),
            (&a.ends[1], &b.ends[1], plus(&b.momentum_sum, 1.0, &a.ends[1].momentum)),
        ];
        spans.iter().any(|(first, last, sum)| {
            [first, last].iter().any(|end| self.dot(&end.momentum, sum) <= 0.0)
        })
    }

    fn joined(&mut self, a: Tree, b: Tree, log_chance_of_b: f64) -> Tree {
        let ([first, _], [_, last]) = (a.ends, b.ends);
        Tree {
            ends: [first, last],
            choice: if self.random.random::<f64>().ln() < log_chance_of_b {
                b.choice
            } else {
                a.choice
            },
            log_weight: log_sum(a.log_weight, b.log_weight),
            momentum_sum: plus(&a.momentum_sum, 1.0, &b.momentum_sum),
        }
    }

    fn leaf(&self, point: Point) -> Tree {
        let (log_weight, momentum_sum) =
            (self.first_energy - self.energy(&point), point.momentum.clone());
        Tree { ends: [point.clone(), point.clone()], choice: point, log_weight, momentum_sum }
    }

    /// Builds a tree of `2^depth` leapfrog steps. Returns `None` if they make a U-turn or diverge.
    fn grow(&mut self, from: &Point, step: f64, depth: u32) -> Result<Option<Tree>> {
        if depth == 0 {
            let leaf = self.leaf(self.leapfrog(from, step)?);
            let is_sound = leaf.log_weight > -MAX_ERROR;
            self.acceptance.0 += if is_sound { leaf.log_weight.exp().min(1.0) } else { 0.0 };
            self.acceptance.1 += 1.0;
            self.has_diverged |= !is_sound;
            return Ok(is_sound.then_some(leaf));
        }
        let Some(a) = self.grow(from, step, depth - 1)? else { return Ok(None) };
        let Some(b) = self.grow(&a.ends[1], step, depth - 1)?.filter(|b| !self.turns(&a, b)) else {
            return Ok(None);
        };
        let log_chance = b.log_weight - log_sum(a.log_weight, b.log_weight);
        Ok(Some(self.joined(a, b, log_chance)))
    }

    fn draw(&mut self, mut start: Point, mut step: f64) -> Result<Point> {
        start.momentum = self
            .variances
            .iter()
            .map(|variance| self.random.sample::<f64, _>(StandardNormal) / variance.sqrt())
            .collect();
        self.first_energy = self.energy(&start);
        let mut tree = self.leaf(start);
        for depth in 0..MAX_DOUBLINGS {
            if self.random.random() {
                tree.ends.reverse();
                step = -step;
            }
            let Some(new) = self.grow(&tree.ends[1], step, depth)? else { break };
            // The new half is favoured, which moves the draw further.
            let (turns, log_chance) = (self.turns(&tree, &new), new.log_weight - tree.log_weight);
            tree = self.joined(tree, new, log_chance);
            if turns {
                break;
            }
        }
        Ok(tree.choice)
    }
}

/// Nesterov's dual averaging of the step's logarithm, with Hoffman and Gelman's constants.
struct StepSize {
    centre: f64,
    count: f64,
    error: f64,
    current: f64,
    average: f64,
}

impl StepSize {
    fn new(step: f64) -> Self {
        Self {
            centre: (10.0 * step).ln(),
            count: 0.0,
            error: 0.0,
            current: step.ln(),
            average: step.ln(),
        }
    }

    fn learn(&mut self, acceptance: f64) {
        self.count += 1.0;
        self.error += (ACCEPTANCE - acceptance - self.error) / (self.count + 10.0);
        self.current = self.centre - self.error * self.count.sqrt() / 0.05;
        self.average += (self.current - self.average) * self.count.powf(-0.75);
    }
}

/// Runs one chain, and returns the model's results and the number of their trajectories that
/// diverged.
pub(super) fn chain<R, F: Fn() -> Result<R>>(
    density: &Density<'_, F>,
    [warmup, draws]: [usize; 2],
    random: &mut impl Rng,
) -> Result<(Vec<R>, usize)> {
    let start = |_| {
        let position = Vec::from_iter((0..density.len()).map(|_| random.random_range(-2.0..2.0)));
        let (log_density, gradient) = density.at(&position)?;
        Ok(log_density.is_finite().then_some(Point {
            position,
            momentum: Vec::new(),
            log_density,
            gradient,
        }))
    };
    let impossible =
        || Err(Error::new(ErrorKind::Invalid, "no start has a finite density and gradient"));
    let mut point =
        (0..ATTEMPTS).map(start).find_map(Result::transpose).unwrap_or_else(impossible)?;
    let (mut variances, mut size, mut window) =
        (vec![1.0; density.len()], StepSize::new(0.1), Vec::<Vec<f64>>::new());
    let (edges, mut results, mut divergences) =
        (WINDOWS.map(|share| (share * warmup as f64) as usize), Vec::new(), 0);
    for number in 0..warmup + draws {
        let mut walk = Walk {
            density,
            random,
            variances: &variances,
            first_energy: 0.0,
            acceptance: (0.0, 0.0),
            has_diverged: false,
        };
        point =
            walk.draw(point, if number < warmup { size.current } else { size.average }.exp())?;
        if number >= warmup {
            divergences += usize::from(walk.has_diverged);
            results.push(density.result(&point.position)?);
            continue;
        }
        size.learn(walk.acceptance.0 / walk.acceptance.1);
        window.extend((number >= edges[0]).then(|| point.position.clone()));
        if edges[1..].contains(&number) && window.len() >= 10 {
            // The estimate from a short window is shrunk towards a small variance.
            let trust = window.len() as f64 / (window.len() + 5) as f64;
            let variance = |at: usize| {
                trust * moments(window.iter().map(|draw| draw[at])).1 + (1.0 - trust) * 1e-3
            };
            (variances, size) =
                ((0..density.len()).map(variance).collect(), StepSize::new(size.average.exp()));
            window.clear();
        }
    }
    Ok((results, divergences))
}
