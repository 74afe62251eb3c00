//! What kernels can say. Expected values come from the same code as plain Rust, or from arithmetic by hand.

use overdub::gpu::*;
use overdub::prelude::*;

use crate::{vector, zeros};

macro_rules! tests {
    ($($test:ident),* $(,)?) => {
        on_each_device!($($test),*);

        /// For a record of their kernels.
        pub(crate) fn all(device: &Device) -> Result<()> {
            [$($test),*].iter().try_for_each(|test| test(device))
        }
    };
}

tests!(
    control_flow_means_what_it_does_in_rust,
    casts_mean_what_they_do_in_rust,
    nested_wrappers_arrive_as_themselves,
    a_group_shares_memory,
    atomics_and_subgroups_count_every_thread,
    vectors_hold_neighbours_whatever_their_type_and_alignment,
    threads_combine_their_values_in_runs,
    packed_shared_memory_rounds,
    children_have_sizes_from_the_device,
    no_other_tensor_sees_a_write,
    a_kernel_with_a_rule_has_gradients,
);

on_each_device!(a_kernel_knows_its_target);

/// Defines a function twice: as a kernel's, on values, and as plain Rust.
macro_rules! twice {
    (fn $name:ident($n:ident: $type:ty) -> i32 $body:block) => {
        mod $name {
            use super::*;

            #[kernel]
            pub(super) fn on_device(y: &mut Tensor, x: &Tensor) {
                y[thread()] = inlined(x[thread()]);
            }

            #[kernel]
            fn inlined($n: Value) -> Value $body

            pub(super) fn on_host($n: $type) -> i32 $body
        }
    };
}

twice! {
    fn winding(n: i32) -> i32 {
        if n < 0 {
            return -n % 7 - n / -3;
        }
        let (mut steps, mut rest) = (0, n + 1);
        while rest != 1 && steps < 40 {
            rest = if rest % 2 == 0 { rest >> 1 } else { 3 * rest + 1 };
            steps += 1;
        }
        let mut counts = [1; 4];
        for i in (2..=n).step_by(3) {
            if i % 5 == 0 || n != 9 && 100 / (n - 9) == 10 {
                continue;
            } else if i > 25 {
                break;
            }
            let before = steps;
            steps ^= i;
            counts[(i % 4) as usize] *= 2 + (before & 1);
        }
        let (low, high) = if steps < rest { (steps, rest) } else { (rest, steps) };
        let steps = low.max(3) - high.min(20);
        steps * 1000 + counts[0] - counts[1] + 3 * counts[2] - 5 * counts[3]
    }
}

twice! {
    fn converting(x: f32) -> i32 {
        let (whole, unsigned, wide) = (x as i32, x as u32, x as i64);
        let back = (unsigned as f32 * 0.25).min(1e6) as i32;
        whole ^ (unsigned >> 3) as i32 ^ (wide >> 30) as i32 ^ (unsigned as i64 >> 29) as i32 ^ back ^ x.is_nan() as i32 ^ (x != 7.9) as i32
    }
}

fn control_flow_means_what_it_does_in_rust(device: &Device) -> Result<()> {
    let x = vector(-20..300, device);
    let y = Kernel::new(winding::on_device).launch(Grid::threads(x.len()), &x, &x)?;
    assert_eq!(y.to_vec::<i32>()?, Vec::from_iter((-20..300).map(winding::on_host)));
    Ok(())
}

fn casts_mean_what_they_do_in_rust(device: &Device) -> Result<()> {
    let values = [0.0, -0.9, 7.9, -7.9, 3e9, -3e9, 5e9, 1e30, -1e30, f32::INFINITY, f32::NAN];
    let (x, blank) = (vector(values, device), zeros(values.len(), DType::I32, device));
    let y = Kernel::new(converting::on_device).launch(Grid::threads(x.len()), &blank, &x)?;
    assert_eq!(y.to_vec::<i32>()?, values.map(converting::on_host));
    Ok(())
}

trait Matrix {
    fn entry(&self, row: Value, column: Value) -> Value;
}

#[derive(Adapt)]
struct Transposed<M>(M);

#[derive(Adapt)]
struct Scaled<M> {
    inner: M,
    factor: f32,
}

#[kernel]
impl Matrix for Tensor {
    fn entry(&self, row: Value, column: Value) -> Value {
        self[[row, column]]
    }
}

#[kernel]
impl<M: Matrix> Matrix for Transposed<M> {
    fn entry(&self, row: Value, column: Value) -> Value {
        self.0.entry(column, row)
    }
}

#[kernel]
impl<M: Matrix> Matrix for Scaled<M> {
    fn entry(&self, row: Value, column: Value) -> Value {
        self.factor * self.inner.entry(row, column)
    }
}

#[kernel]
fn add(sum: &mut Tensor, (a, b): &(impl Matrix, Vec<impl Matrix>)) {
    let (row, column) = (thread() / sum.shape()[1], thread() % sum.shape()[1]);
    sum[(row, column)] = a.entry(row, column);
    for term in b {
        sum[(row, column)] += term.entry(row, column);
    }
}

pub(crate) fn scaled_sum(factor: f32, rows: usize, device: &Device) -> Result<Vec<f32>> {
    let x = vector((0..2 * rows).map(|i| i as f32), device);
    let (wide, tall) = (x.reshape([2, rows])?, x.reshape([rows, 2])?);
    let terms = (
        Scaled { inner: Transposed(wide), factor },
        vec![tall.clone(), tall.slice(1, 1..)?.broadcast_to([rows, 2])?],
    );
    Kernel::new(add).launch(Grid::threads(tall.len()), &tall, &terms)?.to_vec()
}

fn nested_wrappers_arrive_as_themselves(device: &Device) -> Result<()> {
    assert_eq!(scaled_sum(100.0, 3, device)?, [1.0, 302.0, 105.0, 406.0, 209.0, 510.0]);
    Ok(())
}

/// Running sums within each group. The first round reads past what was written, which must be zeros.
#[kernel]
fn scan(y: &mut Tensor, x: &Tensor) {
    let (mut sums, slot) = (shared(2 * group_size(), x.dtype()), group_size() + thread_in_group());
    sums[slot] = x[thread()];
    let mut reach = 1;
    while reach < group_size() {
        barrier();
        let earlier = sums[slot - reach];
        barrier();
        sums[slot] += earlier;
        reach *= 2;
    }
    y[thread()] = sums[slot] + 1000 * group();
}

fn a_group_shares_memory(device: &Device) -> Result<()> {
    let x = vector([1; 300], device);
    let y = Kernel::new(scan).launch(Grid::groups(3, 100), &x, &x)?;
    assert_eq!(y.to_vec::<i32>()?, Vec::from_iter((0..300).map(|i| i % 100 + 1 + i / 100 * 1000)));
    Ok(())
}

#[kernel]
fn tally((counts, total): &mut (Tensor, Tensor), x: &Tensor) {
    let (value, mut largest) = (x[thread()], shared(1, DType::I32));
    atomic_add(counts, value % 3, 1);
    atomic_min(counts, 3, 5 - value);
    atomic_max(&mut largest, 0, value);
    barrier();
    atomic_max(counts, 4, largest[0]);
    let sum = subgroup_sum(value as f32);
    if thread_in_subgroup() == 0 {
        atomic_add(total, 0, sum);
    }
}

fn atomics_and_subgroups_count_every_thread(device: &Device) -> Result<()> {
    let blank = (zeros(5, DType::I32, device), zeros(1, DType::F32, device));
    let (counts, total) =
        Kernel::new(tally).launch(Grid::groups(8, 128), &blank, &vector(0..1024, device))?;
    assert_eq!(
        (counts.to_vec::<i32>()?, total.item::<f32>()?),
        (vec![342, 341, 341, -1018, 1023], 523_776.0)
    );
    Ok(())
}

/// Row `r` gets `sizes[r]` children, and child `c` gets `c % 3` of its own.
#[kernel]
fn family(counts: &mut Tensor, sizes: &Tensor) {
    let (row, size) = (thread(), sizes[thread()]);
    let (is_odd, half) = (row % 2 == 1, size as f32 * 0.5);
    spawn(size as i32, || {
        let child = thread();
        atomic_add(counts, [row, constant(0)], 1);
        spawn(child % 3, || {
            atomic_add(counts, [row, constant(1)], 1 + thread());
            atomic_max(
                counts,
                [row, constant(2)],
                child + (size + half as i64) as i32 + is_odd as i32,
            );
        });
    });
}

fn children_have_sizes_from_the_device(device: &Device) -> Result<()> {
    let sizes = [3i64, 0, -2, 60_000].into_iter().chain([2; 600]);
    let (sizes, blank) =
        (vector(sizes, device), zeros(604 * 3, DType::I32, device).reshape([604, 3])?);
    let counts = Kernel::new(family).launch(Grid::threads(604), &blank, &sizes)?.to_vec::<i32>()?;
    assert_eq!(counts[..12], [3, 4, 6, 0, 0, 0, 0, 0, 0, 60_000, 80_000, 150_000]);
    assert_eq!(counts[12..], [2, 1, 4, 2, 1, 5].repeat(300));
    Ok(())
}

#[kernel]
fn add_first_lane<const LANES: usize>(y: &mut Tensor, x: &Tensor) {
    let vector = load_vector(x, thread(), LANES);
    store_vector(y, thread(), &vector.map(|lane| lane + vector[0]));
}

fn vectors_hold_neighbours_whatever_their_type_and_alignment(device: &Device) -> Result<()> {
    for (dtype, lanes, start) in [
        (DType::F32, 4, 0),
        (DType::F32, 8, 1),
        (DType::BF16, 8, 8),
        (DType::F16, 2, 3),
        (DType::I8, 16, 16),
        (DType::I64, 4, 4),
    ] {
        let x = vector(-20..40, device).cast(dtype)?.slice(0, start..start + 32)?;
        let y = match lanes {
            2 => Kernel::new(add_first_lane::<2>).launch(Grid::threads(16), &x, &x)?,
            4 => Kernel::new(add_first_lane::<4>).launch(Grid::threads(8), &x, &x)?,
            8 => Kernel::new(add_first_lane::<8>).launch(Grid::threads(4), &x, &x)?,
            _ => Kernel::new(add_first_lane::<16>).launch(Grid::threads(2), &x, &x)?,
        };
        let element = |index: usize| (start + index) as i32 - 20;
        let expected = (0..32).map(|index| element(index) + element(index / lanes * lanes));
        assert_eq!(y.cast(DType::I32)?.to_vec::<i32>()?, Vec::from_iter(expected), "{dtype}");
    }
    let x = zeros(7, DType::F32, device);
    let past_the_end = Kernel::new(add_first_lane::<4>).launch(Grid::threads(2), &x, &x);
    crate::assert_refused(past_the_end, overdub::ErrorKind::Index, "index ");
    Ok(())
}

#[kernel]
fn sums_and_maxima(y: &mut Tensor, x: &Tensor) {
    let mine = x[thread()];
    for (row, threads) in [4usize, 128].into_iter().enumerate() {
        let [sum, most] =
            reduce_across(threads, [mine, mine], |a, b| [a[0] + b[0], a[1].max(b[1])]);
        y[[constant(row), thread()]] = 1000 * sum + most;
    }
}

fn threads_combine_their_values_in_runs(device: &Device) -> Result<()> {
    let (values, blank) =
        (Vec::from_iter((0..256).map(|i| i * 37 % 101)), zeros(512, DType::I32, device));
    let x = vector(values.clone(), device);
    let y =
        Kernel::new(sums_and_maxima).launch(Grid::groups(2, 128), &blank.reshape([2, 256])?, &x)?;
    let runs = [4, 128].into_iter().flat_map(|threads| values.chunks(threads));
    let each =
        |run: &[i32]| vec![1000 * run.iter().sum::<i32>() + run.iter().max().unwrap(); run.len()];
    assert_eq!(y.to_vec::<i32>()?, Vec::from_iter(runs.flat_map(each)));
    Ok(())
}

#[kernel]
fn reverse_in_bf16(y: &mut Tensor, x: &Tensor) {
    let mut tile = shared_packed(4, DType::BF16);
    if thread() < 3 {
        tile[thread()] = x[thread()];
    }
    barrier();
    y[thread()] = tile[3 - thread()];
}

fn packed_shared_memory_rounds(device: &Device) -> Result<()> {
    let x = vector([257f32, 259.0, -0.5, 9.0], device);
    let y = Kernel::new(reverse_in_bf16).launch(Grid::groups(1, 4), &x, &x)?;
    assert_eq!(y.to_vec::<f32>()?, [0.0, -0.5, 260.0, 256.0]);
    Ok(())
}

#[kernel]
fn shift(y: &mut Tensor, x: &Tensor) {
    y[thread() + 1] += x[thread()];
}

fn no_other_tensor_sees_a_write(device: &Device) -> Result<()> {
    for dtype in [DType::F32, DType::U8, DType::BF16] {
        let x = vector(1..=5, device).cast(dtype)?;
        let (view, y) = (x.slice(0, 1..)?, Kernel::new(shift).launch(Grid::threads(4), &x, &x)?);
        let [x, view, y] = [x, view, y].map(|tensor| tensor.cast(DType::I32)?.to_vec::<i32>());
        assert_eq!([x?, view?, y?], [vec![1, 2, 3, 4, 5], vec![2, 3, 4, 5], vec![1, 3, 5, 7, 9]]);
    }
    Ok(())
}

#[kernel]
fn cube(y: &mut Tensor, x: &Scaled<Tensor>) {
    y[thread()] = x.factor * x.inner[thread()].powf(3);
}

fn a_kernel_with_a_rule_has_gradients(device: &Device) -> Result<()> {
    let rule = |x: &Scaled<Tensor>, _: &Tensor, dy: &Tensor| {
        Ok(Scaled { inner: ((dy * x.inner.square())? * (3.0 * x.factor))?, factor: x.factor })
    };
    let (kernel, x) = (Kernel::new(cube).derivative(rule), vector([1f32, -2.0], device));
    let sum = |kernel: &Kernel<_, _>, x: &Tensor| {
        kernel
            .launch(Grid::threads(2), &x.full_like(0)?, &Scaled { inner: x.clone(), factor: 2.0 })?
            .sum_all()
    };
    let slope = |x: &Tensor| grad(x, |x| sum(&kernel, x));
    let compiled = overdub::compile(slope);
    for (found, expected) in [
        (slope(&x)?, vec![6.0, 24.0]),
        (compiled.call(&x)?, vec![6.0, 24.0]),
        (grad(&x, |x| slope(x)?.sum_all())?, vec![12.0, -24.0]),
        (jvp(&x, &x, |x| sum(&kernel, x))?.1, vec![-42.0]),
    ] {
        assert_eq!(found.to_vec::<f32>()?, expected);
    }
    crate::assert_refused(
        grad(&x, |x| sum(&Kernel::new(cube), x)),
        overdub::ErrorKind::Unsupported,
        "Kernel::derivative",
    );
    Ok(())
}

#[kernel]
fn introduce(y: &mut Tensor, (): &()) {
    y[0] = match target().language {
        Language::Wgsl => 1,
        Language::Cuda => 2,
        _ => 3,
    };
    if target().generation >= 80 {
        y[0] += 10;
    }
}

pub(crate) fn introduction(device: &Device) -> Result<i32> {
    Kernel::new(introduce).launch(Grid::threads(1), &zeros(1, DType::I32, device), &())?.item()
}

fn a_kernel_knows_its_target(device: &Device) -> Result<()> {
    assert_eq!(introduction(device)?, if *device == Device::cpu() { 3 } else { 1 });
    Ok(())
}

#[kernel]
fn mistaken<const MISTAKE: usize>(y: &mut Tensor, x: &Tensor) {
    let vector = load_vector(x, thread(), 4);
    match MISTAKE {
        0 => y[thread()] = vector[4],
        1 => y[thread()] = vector[thread()],
        2 => store_vector(y, thread(), &vector.map(|lane| lane as i32)),
        3 => y[thread()] = reduce_across(32, [vector[0]], |[a], [b]| [(a + b) as i32])[0],
        _ => {
            if thread() < 20 {
                y[thread()] = reduce_across(32, [vector[0]], |[a], [b]| [a + b])[0];
            }
        }
    }
}

#[test]
fn mistakes_with_vectors_and_reductions_are_errors() {
    let (x, grid) = (zeros(128, DType::F32, &Device::cpu()), Grid::groups(1, 32));
    for (outcome, cause, place) in [
        (Kernel::new(mistaken::<0>).launch(grid, &x, &x), "a vector of 4 has no lane 4", file!()),
        (Kernel::new(mistaken::<1>).launch(grid, &x, &x), "#[unroll]", file!()),
        (Kernel::new(mistaken::<2>).launch(grid, &x, &x), "expected f32 but found i32", file!()),
        (Kernel::new(mistaken::<3>).launch(grid, &x, &x), "expected f32 but found i32", file!()),
        (Kernel::new(mistaken::<4>).launch(grid, &x, &x), "only 20 of a group's 32 threads", ""),
    ] {
        let error = outcome.unwrap_err().without_location().to_string();
        assert!(error.contains(cause) && error.contains(place), "{error}");
    }
}
