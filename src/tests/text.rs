//! The text of each IR.

use super::*;
use crate::{
    compiler::tensor_ir,
    ir::index::{Index, Var},
};

#[track_caller]
fn assert_text(ir: impl ToString, expected: &str) {
    let text = ir.to_string();
    assert!(text == expected.trim_start(), "the text is\n{text}");
}

#[test]
fn a_softmax_prints_as_tensor_ir() {
    let x = input(&[4, 1024]);
    assert_text(
        tensor_ir(&program_of(&[&x.softmax(-1)]), &H200),
        "
%0 = input 0: f32[4, 1024]
%1 = row_reduce max %0: f32[4, 1]
%2 = sub %0, %1: f32[4, 1024]
%3 = quick_exp %2: f32[4, 1024]
%4 = row_reduce sum %3: f32[4, 1]
%5 = 1.0: f32[]
%6 = div %5, %4: f32[4, 1]
%7 = mul %3, %6: f32[4, 1024]
output 0 = %7
",
    );
}

#[test]
fn a_softmax_prints_as_a_plan_of_one_kernel() {
    let x = input(&[4, 1024]);
    assert_text(
        gpu_plan(&[&x.softmax(-1)]),
        "
plan: arena of 0 bytes
  b0 = input 0: 16384 bytes
  b1 = output 0: 16384 bytes
  output 0: 16384 bytes
step 0: kernel(a0: f32, a1: f32): rows r < n, c < 1024
  %0 = load a0[1024r + c]: f32
  %1 = reduce max %0 over c: f32
  %2 = sub %0, %1: f32
  %3 = quick_exp %2: f32
  %4 = reduce sum %3 over c: f32
  %5 = 1.0: f32
  %6 = div %5, %4: f32
  %7 = mul %3, %6: f32
  store a1[1024r + c], %7
  on (b0, b1), n = 4
",
    );
}

#[test]
fn a_linear_layer_prints_as_a_call_and_a_kernel() {
    let [x, weight, bias] = [&[8, 16][..], &[32, 16], &[32]].map(input);
    let y = linear(&x, &weight, Some(&bias)).tanh();
    assert_text(
        tensor_ir(&program_of(&[&y]), &H200),
        "
%0 = input 0: f32[8, 16]
%1 = input 1: f32[32, 16]
%2 = input 2: f32[32]
%3 = permute [1, 0] %1: f32[16, 32] strides [1, 16] in %1
%4 = call matmul %0, %3, %2
%5 = result %4: f32[8, 32]
%6 = tanh %5: f32[8, 32]
output 0 = %6
",
    );
    assert_text(
        gpu_plan(&[&y]),
        "
plan: arena of 0 bytes
  b0 = output 0: 1024 bytes
  b1 = output 0: 1024 bytes
  b2 = input 0: 512 bytes
  b3 = input 1: 2048 bytes
  b4 = input 2: 128 bytes
  output 0: 1024 bytes
step 0: call matmul
  read b2: f32[8, 16]
  read b3: f32[16, 32] strides [1, 16]
  read b4: f32[32]
  write b0: f32[8, 32]
step 1 after 0: kernel(a0: f32, a1: f32): flat c < n
  %0 = load a0[c]: f32
  %1 = tanh %0: f32
  store a1[c], %1
  on (b0, b1), n = 256
",
    );
}

#[test]
fn an_index_prints_as_arithmetic() {
    let (row, column) = (Index::var(Var::Row, 5), Index::var(Var::Column, 12));
    let position = row.clone() * 12 + column.clone();
    assert_text(Index::default(), "0");
    assert_text(row * -3 + column.clone() + -2, "-3r + c - 2");
    assert_text(position.div(5), "(12r + c) / 5");
    assert_text(column.div(4) + column.rem(4) * 3, "(c / 4) + 3(c mod 4)");
    assert_text((column + -1).guard(7) * 2, "2*guard(c - 1, 7)");
}

#[test]
fn an_explanation_shows_its_kernels() {
    assert!(explain(&[&input(&[100]).sin()]).plan().contains("= sin %0: f32"));
}

#[test]
fn the_architecture_page_shows_each_ir_as_it_prints() {
    let x = input(&[4096, 16]);
    let program = program_of(&[&x.exp().sum_dim(1)]);
    let (page, plan) = (std::fs::read_to_string("docs/architecture.md").unwrap(), plan_for(&program, &H200));
    let texts =
        [tensor_ir(&program, &H200).to_string(), plan.to_string(), launches(&plan, &H200).kernels[0].to_string()];
    assert!(texts.iter().all(|text| page.replace('\r', "").contains(text)), "the texts are\n{}", texts.join("\n"));
}
