//! Updates that touch only the rows that were looked up, against those of whole tables.

use super::REFERENCE;
use crate::support::*;
use oxyfuse::prelude::*;

fn table(dtype: DType) -> Param {
    let cosines = (0..60).map(|at| f64::from(at).cos()).collect();
    Param::new(Tensor::from_data(cosines, [20, 3]).to_dtype(dtype).to(Device::best()))
}

/// One row comes twice, and the last five never.
fn look_up(table: &Param, step: i64) -> Tensor {
    let ids = vector(&[0, 1, 4, 9, 16].map(|square| (square + 3 * step) % 15));
    (3.0 * embedding(&ids, &table.tensor()).to_dtype(DType::F32) + step).sin().sum()
}

#[test]
fn sparse_adam_is_pytorchs() {
    for reads_gradient in [false, true] {
        let table = table(DType::F32);
        let mut optimizer = SparseAdam::new(vec![table.clone()], 0.02).betas(0.8, 0.9).eps(1e-3);
        for step in 0..20 {
            optimizer.zero_grad();
            look_up(&table, step).backward();
            if reads_gradient {
                realize(&[&table.grad().unwrap()]);
            }
            optimizer.step();
        }
        assert_same(&table.tensor(), &REFERENCE["optimizer.sparse_adam"], 1e-5);
    }
}

#[test]
fn rows_get_what_the_whole_table_would() {
    type Maker = fn(Vec<Param>) -> Box<dyn Optimizer>;
    let makers: [(Maker, DType, f64); 6] = [
        (|own| Box::new(Sgd::new(own, 0.1).grad_scale(0.5)), DType::F32, 1e-5),
        (|own| Box::new(Sgd::new(own, 0.1)), DType::BF16, 2e-2),
        (|own| Box::new(Sgd::new(own, 0.1).weight_decay(0.1)), DType::F32, 1e-5),
        (|own| Box::new(Adagrad::new(own, 0.1)), DType::F32, 1e-5),
        (|own| Box::new(Adagrad::new(own, 0.1).clamp_weights(-0.5, 0.5)), DType::F32, 1e-5),
        (|own| Box::new(SparseAdam::new(own, 0.1)), DType::F32, 1e-5),
    ];
    for (make, dtype, tolerance) in makers {
        // A gradient that has been computed is whole.
        let [sparse, whole] = [false, true].map(|computes| {
            let (table, mut seen) = (table(dtype), Vec::new());
            let mut optimizer = make(vec![table.clone()]);
            for step in 0..3 {
                optimizer.zero_grad();
                (look_up(&table, step) + look_up(&table, step + 3) * 0.5).backward();
                if computes {
                    realize(&[&table.grad().unwrap()]);
                }
                seen.extend([table.tensor(), clip_grad_norm(&optimizer.parameters(), 2.0)]);
                optimizer.step();
            }
            seen.into_iter().chain([table.tensor(), table.grad().unwrap()]).chain(optimizer.state_dict().into_values())
        });
        sparse.zip(whole).for_each(|(sparse, whole)| assert_same(&sparse, &whole, tolerance));
    }
}

#[test]
fn a_skipped_step_changes_no_row() {
    let (table, mut scaler) = (table(DType::F32), GradScaler::new());
    let (before, mut optimizer) = (table.tensor(), Sgd::new(vec![table.clone()], 0.1));
    scaler.scale(&(look_up(&table, 0) * f32::INFINITY)).backward();
    scaler.step(&mut optimizer);
    assert_same(&table.tensor(), &before, 0.0);
}
