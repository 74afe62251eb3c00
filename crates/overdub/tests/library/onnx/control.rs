//! Control flow and functions, in files that we read and in those that we write.

use overdub::{cond, scan, while_loop};

use super::files::{assert_refused, open};
use super::wire::{Message, model, node};
use super::*;

#[test]
fn control_flow_and_masks_survive_an_export() -> Result<()> {
    let rows = |x: &Tensor| x.flatten(1);
    let running = |x: &Tensor| {
        let step = |sum: &Tensor, row: &Tensor| Ok((((sum * 0.5)? + row.tanh())?, (sum * row)?));
        Ok(scan(&ones([50]), &rows(x)?, step)?.1)
    };
    check_free_batch("control_scan", running)?;
    check_free_batch("control_scan_gradient", |x| grad(x, |x| running(x)?.sum_all()))?;
    check_free_batch("control_cond", |x| {
        cond(&x.abs()?.sum_all()?.gt(60)?, || x.sin(), || x.repeat(0, 2))
    })?;
    check_free_batch("control_while", |x| while_loop(x, |x| x.norm(..)?.gt(1), |x| x / 2))?;
    check_free_batch("control_mask", |x| x.masked(&x.gt(1)?)?.cumsum(0)?.flip(0))
}

fn function(name: &str, nodes: &[Message]) -> Vec<u8> {
    let head = Message::default().bytes(1, name).bytes(4, "in").bytes(5, "out").bytes(10, "mine");
    Message::default().bytes(25, nodes.iter().fold(head, |all, node| all.bytes(7, &node.0)).0).0
}

fn call(name: &str, input: &str, output: &str) -> Message {
    node(name, &[input], output).bytes(7, "mine")
}

#[test]
fn a_models_own_functions_are_inlined_with_their_attributes() -> Result<()> {
    let reference = Message::default().bytes(1, "axis").bytes(21, "along").int(20, 2);
    let doubled =
        function("Doubled", &[node("Concat", &["in", "in"], "out").bytes(5, reference.0)]);
    let nodes = [
        call("Doubled", "x", "a").with_int("along", 0),
        call("Doubled", "a", "y").with_int("along", 1),
    ];
    let y =
        open(&[model(18, &nodes, &[]), doubled].concat())?.forward(&tensor(&[1.0, 2.0], [1, 2]))?;
    assert_eq!((y.shape(), values(&y)), (&[2, 4][..], [1.0, 2.0].repeat(4)));

    let endless = function("Again", &[call("Again", "in", "out")]);
    assert_refused(
        open(&[model(18, &[call("Again", "x", "y")], &[]), endless].concat()),
        &["nest more than 64 deep"],
    );
    Ok(())
}
