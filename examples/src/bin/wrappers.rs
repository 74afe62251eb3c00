//! One kernel for any nest of matrix wrappers, used under `grad`. It fits a matrix so that the row sums of
//! squares of twice its transpose come out as wanted.

use overdub::gpu::{Grid, Kernel, Value, kernel, thread};
use overdub::optim;
use overdub::prelude::*;

trait Matrix: Adapt + Send + Sync + 'static {
    /// On the host.
    fn sizes(&self) -> [usize; 2];

    /// In a kernel.
    fn entry(&self, row: Value, column: Value) -> Value;

    /// The gradient at its tensor, from that at its entries.
    fn pull_back(&self, at_entries: &Tensor) -> Result<Self>;
}

// A wrapper needs only the derive to be an argument.
#[derive(Adapt)]
struct Transposed<M>(M);

#[derive(Adapt)]
struct Scaled<M> {
    inner: M,
    factor: f32,
}

impl Matrix for Tensor {
    fn sizes(&self) -> [usize; 2] {
        [self.shape()[0], self.shape()[1]]
    }

    #[kernel]
    fn entry(&self, row: Value, column: Value) -> Value {
        self[[row, column]]
    }

    fn pull_back(&self, at_entries: &Tensor) -> Result<Self> {
        Ok(at_entries.clone())
    }
}

impl<M: Matrix> Matrix for Transposed<M> {
    fn sizes(&self) -> [usize; 2] {
        let [rows, columns] = self.0.sizes();
        [columns, rows]
    }

    #[kernel]
    fn entry(&self, row: Value, column: Value) -> Value {
        self.0.entry(column, row)
    }

    fn pull_back(&self, at_entries: &Tensor) -> Result<Self> {
        self.0.pull_back(&at_entries.transpose(0, 1)?).map(Self)
    }
}

impl<M: Matrix> Matrix for Scaled<M> {
    fn sizes(&self) -> [usize; 2] {
        self.inner.sizes()
    }

    #[kernel]
    fn entry(&self, row: Value, column: Value) -> Value {
        self.factor * self.inner.entry(row, column)
    }

    fn pull_back(&self, at_entries: &Tensor) -> Result<Self> {
        Ok(Self { inner: self.inner.pull_back(&(at_entries * self.factor)?)?, ..*self })
    }
}

#[kernel]
fn row_squares(sums: &mut Tensor, matrix: &impl Matrix) {
    let mut sum = 0.0;
    for column in 0..matrix.sizes()[1] {
        let entry = matrix.entry(thread(), column);
        sum += entry * entry;
    }
    sums[thread()] = sum;
}

/// `slopes` starts as the gradient at each row's sum.
#[kernel]
fn entry_slopes(slopes: &mut Tensor, matrix: &impl Matrix) {
    let columns = matrix.sizes()[1];
    slopes[thread()] *= 2.0 * matrix.entry(thread() / columns, thread() % columns);
}

fn squares<M: Matrix>(matrix: &M, device: &Device) -> Result<Tensor> {
    let kernel = Kernel::new(row_squares).derivative(|matrix: &M, _, at_sums: &Tensor| {
        let first = at_sums.unsqueeze(1)?.broadcast_to(matrix.sizes())?;
        matrix.pull_back(&Kernel::new(entry_slopes).launch(
            Grid::threads(first.len()),
            &first,
            matrix,
        )?)
    });
    let [rows, _] = matrix.sizes();
    kernel.launch(Grid::threads(rows), &Tensor::zeros([rows], DType::F32)?.to(device)?, matrix)
}

fn main() -> Result<()> {
    let device = std::env::args()
        .nth(1)
        .map_or_else(|| Ok(overdub::best_device()), |name| overdub::device(&name))?;
    let wanted = Tensor::from_vec(vec![1f32, 4.0, 9.0], [3])?.to(&device)?;
    let mut matrix =
        Scaled { inner: Transposed(Tensor::ones([5, 3], DType::F32)?), factor: 2.0 }.to(&device)?;
    let mut adam = optim::Adam::new(0.05);
    for _ in 0..300 {
        let gradient =
            grad(&matrix, |matrix| (squares(matrix, &device)? - &wanted)?.square()?.sum_all())?;
        adam.step(&mut matrix, &gradient)?;
    }
    println!("{:.2}", squares(&matrix, &device)?);
    Ok(())
}
