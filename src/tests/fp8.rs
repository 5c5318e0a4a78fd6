//! What a GPU runs for 8-bit floats.

use super::*;
use crate::{
    fp8::Fp8,
    ir::{op::Routine, plan::Refusal},
};

fn plan(rows: usize) -> Plan {
    plan_for(&program(rows), &H200)
}

/// Forward and backward.
pub(super) fn program(rows: usize) -> Program {
    let (x, layer) = (input(&[rows, 1024]).with_grad(), Linear::new(1024, 2048));
    let loss = autocast(DType::F8E4M3, || layer.forward(&x).square().mean());
    loss.backward();
    program_of(&[&loss, &x.grad().unwrap(), &layer.weight.grad().unwrap()])
}

#[test]
fn a_layer_is_three_scaled_products_and_each_operand_is_rounded_once() {
    for rows in [2048, 1030] {
        let plan = plan(rows);
        let routines: Vec<Routine> = plan.calls().map(|call| call.routine).collect();
        let count = |wanted: Routine| routines.iter().filter(|&&routine| routine == wanted).count();
        let [forward, backward] = [Fp8::E4M3, Fp8::E5M2].map(|left| count(Routine::ScaledMatmul([left, Fp8::E4M3])));
        assert_eq!((forward, backward, count(Routine::Transpose), routines.len()), (1, 2, 3, 6));
        // A debug build verifies each kernel as it is scheduled.
        assert!(!launches(&plan, &H200).kernels.is_empty());
        if rows % 16 == 0 {
            assert_eq!(plan.to_string().matches("encode_").count(), 3, "{plan}");
        }
    }
}

#[test]
fn a_refused_product_and_a_gradient_in_eight_bits_are_decomposed() {
    let (x, weight) = (input(&[64, 64]), input(&[64, 64]).to_dtype(DType::F8E4M3).with_grad());
    let y = autocast(DType::F8E4M3, || linear(&x, &weight, None));
    y.square().sum().backward();
    let scaled = |plan: &Plan| {
        let calls = plan.calls().filter(|call| matches!(call.routine, Routine::ScaledMatmul(_)));
        calls.map(|call| Refusal { call: call.signature(), reason: String::new() }).collect::<Vec<_>>()
    };
    let program = program_of(&[&weight.grad().unwrap()]);
    let refusals = scaled(&plan_for(&program, &H200));
    assert_eq!(refusals.len(), 1);
    assert!(scaled(&compile(&program, &H200, &Choices { refusals, ..Choices::default() })).is_empty());
}
