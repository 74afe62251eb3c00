//! Element-wise kernels and copies over any views.

use super::*;
use overdub_kernels::Strided;
use overdub_kernels::elementwise::{
    Binary, Compare, Math, Unary, binary, compare, convert, copy, math, select, unary,
};

/// `(size, stride)` for the given sizes, with the axes stored in any order, stepped or broadcast.
fn view(shape: Vec<usize>) -> impl Strategy<Value = Vec<(usize, usize)>> {
    let order = Just((0..shape.len()).collect::<Vec<_>>()).prop_shuffle();
    let steps = prop::collection::vec(
        prop_oneof![6 => Just(1usize), 1 => Just(0), 1 => Just(2)],
        shape.len(),
    );
    (order, steps).prop_map(move |(order, steps)| {
        let (mut axes, mut pitch) = (vec![(0, 0); shape.len()], 1);
        for axis in order {
            axes[axis] = (shape[axis], pitch * steps[axis]);
            pitch *= (shape[axis] * steps[axis]).max(1);
        }
        axes
    })
}

fn two_views() -> impl Strategy<Value = [Vec<(usize, usize)>; 2]> {
    let shapes = prop_oneof![
        prop::collection::vec(0..7usize, 0..6),
        prop::collection::vec(1..45usize, 2..4),
        prop::collection::vec(100..400usize, 2),
    ];
    shapes.prop_flat_map(|shape| [view(shape.clone()), view(shape)])
}

/// Data for a view, and its elements in order.
fn filled(axes: &[(usize, usize)], seed: u64) -> (Vec<f64>, Vec<f64>) {
    let offsets = axes.iter().fold(vec![0], |outer, &(size, stride)| {
        outer.iter().flat_map(|first| (0..size).map(move |i| first + i * stride)).collect()
    });
    let len = offsets.iter().max().map_or(0, |last| last + 1);
    let data: Vec<_> = noise(len, seed).iter().map(|x| (x * 40.0).floor() / 4.0).collect();
    let elements = offsets.iter().map(|&offset| data[offset]).collect();
    (data, elements)
}

fn check<T: Float>([a_axes, b_axes]: &[Vec<(usize, usize)>; 2], threads: usize) {
    let ((a_data, a), (b_data, b)) = (filled(a_axes, 1), filled(b_axes, 2));
    let expect =
        |f: fn(f64, f64) -> f64| a.iter().zip(&b).map(|(&a, &b)| f(a, b)).collect::<Vec<_>>();
    let (a_data, b_data, len) = (narrow::<T>(&a_data), narrow::<T>(&b_data), a.len());
    let x = &Strided::new(&a_data, a_axes.iter().copied()).unwrap();
    let y = &Strided::new(&b_data, b_axes.iter().copied()).unwrap();
    Machine::each(threads, || {
        assert_eq!(written(len, |out| copy(x, out)), narrow::<T>(&a));
        assert_eq!(written(len, |out| convert::<T, i32>(x, out)), narrow::<i32>(&a));
        assert_close(&written(len, |out| unary(Unary::Relu, x, out)), &expect(|a, _| a.max(0.0)));
        assert_close(&written(len, |out| math(Math::Sqrt, x, out)), &expect(|a, _| a.sqrt()));
        assert_close(&written(len, |out| binary(Binary::Sub, x, y, out)), &expect(|a, b| a - b));
        assert_close(&written(len, |out| binary(Binary::Div, x, y, out)), &expect(|a, b| a / b));
        let less = written(len, |out| compare(Compare::Lt, x, y, out));
        assert_close(&written(len, |out| select(&less[..].into(), x, y, out)), &expect(f64::min));
    });
}

proptest! {
    #![proptest_config(config(150))]

    #[test]
    fn any_view_gives_what_its_elements_do(views in two_views(), threads in thread_counts()) {
        check::<f32>(&views, threads);
        check::<f64>(&views, threads);
    }
}

#[test]
fn transposed_integers_keep_every_bit() {
    // These patterns are signalling NaNs and subnormals when they are read as floats.
    let data: Vec<i32> = (0..1200).map(|i| if i % 2 == 0 { 0x7F80_0001 + i } else { i }).collect();
    let expected: Vec<_> = (0..1200).map(|i| data[i % 30 * 40 + i / 30]).collect();
    let view = Strided::new(&data, [(40, 1), (30, 40)]).unwrap();
    Machine::each(1, || assert_eq!(written(1200, |out| copy(&view, out)), expected));
}

#[test]
fn views_that_do_not_fit_are_refused() {
    assert!(Strided::new(&[0u8; 6], [(2, 4), (3, 1)]).is_err());
    assert!(Strided::new(&[0u8; 6], [(usize::MAX, 0), (2, 0)]).is_err());
    assert!(unary(Unary::Neg, &[1i32, 2][..].into(), &mut [0; 3]).is_err());
}
