//! One step that stands for all of a loop's. Its derivative is another such step, which goes through time the other way.

use crate::{
    graph::{Ends, Lifted, Value},
    origin::fail,
    runtime,
    tensor::{
        Tensor,
        backward::pull_back_within,
        modes::Modes,
        tape::{Factors, TapeNode, Term},
    },
};
use std::sync::{Arc, OnceLock};

/// What a step takes or gives.
#[derive(Clone)]
pub(super) struct Carried {
    pub states: Vec<Tensor>,
    /// Those of one time, or of all stacked.
    pub timed: Vec<Tensor>,
}

/// Where the values and the tape of a step start.
#[derive(Clone, Copy)]
pub(super) struct Start {
    pub value: u64,
    pub tape: u64,
}

pub(super) struct Traced {
    variables: Carried,
    /// The states that it took come last, as its derivative needs them.
    results: Carried,
    start: Start,
    is_reversed: bool,
    lifted: Lifted,
    derivative: OnceLock<Option<Derivative>>,
}

/// Its states are the gradients of the states, and then sums for what lies outside the loop. It takes all the variables
/// and then the outputs' gradients, and gives the gradients of the inputs and then factors for what lies outside.
struct Derivative {
    step: Arc<Traced>,
    /// Each with one step's term.
    outside: Vec<(Arc<TapeNode>, Term)>,
}

impl Carried {
    pub fn all(&self) -> impl Iterator<Item = &Tensor> {
        self.states.iter().chain(&self.timed)
    }

    fn ends(&self) -> Ends {
        Ends { values: self.all().map(|x| x.value.clone()).collect(), states: self.states.len() }
    }

    fn split(mut all: Vec<Tensor>, states: usize) -> Carried {
        Carried { timed: all.split_off(states), states: all }
    }
}

impl Start {
    pub fn now() -> Start {
        Start { value: Value::next_sequence(), tape: TapeNode::next_sequence() }
    }
}

fn tracked<'a>(tensors: impl IntoIterator<Item = &'a Tensor>) -> impl Iterator<Item = &'a Tensor> {
    tensors.into_iter().filter(|x| x.requires_grad())
}

fn zeros(shape: &[usize], like: &Tensor) -> Tensor {
    Tensor::constant(0, shape, like.dtype(), like.device())
}

impl Traced {
    /// `known` are values that an earlier step captured.
    pub fn new(
        variables: Carried,
        mut results: Carried,
        start: Start,
        is_reversed: bool,
        known: &[Value],
    ) -> Option<Traced> {
        results.timed.extend(variables.states.iter().cloned());
        let lifted = Lifted::new(&variables.ends(), &results.ends(), is_reversed, known)?;
        Some(Traced { variables, results, start, is_reversed, lifted, derivative: OnceLock::new() })
    }

    pub fn has_derivative(&self) -> bool {
        self.derivative().is_some()
    }

    fn outputs(&self) -> &[Tensor] {
        &self.results.timed[..self.results.timed.len() - self.results.states.len()]
    }

    #[track_caller]
    fn derivative(&self) -> Option<&Derivative> {
        let trace = || {
            let (_modes, effects) =
                (Modes { records_grad: true, expands: true, ..Modes::current() }.apply(), runtime::effects());
            let (variables, stand_in) = (&self.variables, |like: &Tensor| zeros(like.shape(), like).variable(true));
            let seeds: Vec<Tensor> = self.results.all().map(stand_in).collect();
            let roots =
                self.results.all().zip(&seeds).filter_map(|(result, seed)| Some((result.tape.clone()?, seed.clone())));
            let wanted: Vec<&Tensor> = variables.states.iter().chain(tracked(&variables.timed)).collect();
            let (gradients, outside) = pull_back_within(roots.collect(), &wanted, self.start.tape);

            let (seeds, mut results) =
                (Carried::split(seeds, variables.states.len()), Carried::split(gradients, variables.states.len()));
            let mut own =
                Carried { states: seeds.states, timed: variables.all().cloned().chain(seeds.timed).collect() };
            for (_, term) in &outside {
                match term {
                    Term::Product(factors) => results.timed.extend(factors.sides.iter().cloned()),
                    Term::Whole(term) | Term::Part(.., term) => {
                        let sum = stand_in(&term.widened());
                        results.states.push(&sum + term);
                        own.states.push(sum);
                    }
                }
            }
            let step = Traced::new(own, results, self.start, !self.is_reversed, &self.lifted.captures)?;
            (runtime::effects() == effects).then(|| Derivative { step: Arc::new(step), outside })
        };
        self.derivative.get_or_init(trace).as_ref()
    }

    /// Records the loop.
    #[track_caller]
    pub fn run(self: &Arc<Self>, operands: &Carried) -> Carried {
        let (states, outputs) = (operands.states.len(), self.outputs().len());
        let values = self.lifted.record(&operands.ends().values, &self.results.ends().values);
        let mut node = None;
        if Modes::current().records_grad {
            let Some(Derivative { outside, .. }) = self.derivative() else {
                fail!("the step of this loop has no derivative of so high an order. Write the loop out with `for`")
            };
            // A variable that is not tracked has no gradient, whatever it stands for now.
            let pairs = operands.all().zip(self.variables.all());
            let parents =
                pairs.filter(|(_, variable)| variable.requires_grad()).map(|(operand, _)| operand.tape.clone());
            let parents: Vec<_> = parents.chain(outside.iter().map(|(node, _)| Some(node.clone()))).collect();
            let (step, is_tracked) = (self.clone(), parents.iter().map(Option::is_some).collect::<Vec<_>>());
            let taken = values[states + outputs..].iter().cloned().map(Tensor::untracked);
            let saved: Vec<Tensor> = taken.chain(operands.timed.iter().cloned()).collect();
            node =
                TapeNode::of_several(parents.into_iter().flatten().collect(), &saved, move |node, gradients, saved| {
                    let terms = step.pull_back(node, gradients, saved);
                    terms
                        .into_iter()
                        .zip(&is_tracked)
                        .filter(|(_, is_tracked)| **is_tracked)
                        .map(|(term, _)| Some(term))
                        .collect()
                });
        }
        let results = values.into_iter().take(states + outputs).enumerate();
        Carried::split(results.map(|(at, value)| Tensor::new(value).among_results(node.as_ref(), at)).collect(), states)
    }

    /// A term for each tracked variable, and then for what lies outside. `saved` are all the variables, stacked.
    #[track_caller]
    fn pull_back(&self, node: &Arc<TapeNode>, gradients: &[Option<Tensor>], saved: &[Tensor]) -> Vec<Term> {
        let Derivative { step, outside } = self.derivative().expect("it was traced when the loop was recorded");
        let (states, times) = (self.variables.states.len(), saved[0].size(0));
        let given = |at: usize| gradients.get(at).cloned().flatten();
        let first = step.variables.states.iter().enumerate();
        let first =
            first.map(|(at, like)| given(at).filter(|_| at < states).unwrap_or_else(|| zeros(like.shape(), like)));
        let taken = (states + self.outputs().len()..)
            .zip(&saved[..states])
            .map(|(at, x)| x.clone().among_results(Some(node), at));
        let seeds = (states..)
            .zip(&self.results.timed)
            .map(|(at, like)| given(at).unwrap_or_else(|| zeros(&[&[times], like.shape()].concat(), like)));
        let timed = taken.chain(saved[states..].iter().cloned()).chain(seeds).collect();
        let Carried { states: mut last, timed } = step.run(&Carried { states: first.collect(), timed });

        let (mut sums, mut timed) = (last.split_off(states).into_iter(), timed.into_iter());
        let of_states = last.into_iter().zip(&self.variables.states).filter(|(_, state)| state.requires_grad());
        let of_inputs = timed.by_ref().take(tracked(&self.variables.timed).count());
        let mut terms: Vec<Term> = of_states.map(|(last, _)| last).chain(of_inputs).map(Term::Whole).collect();
        let mut next =
            |is_sum: bool| if is_sum { sums.next() } else { timed.next() }.expect("the step gives each term");
        terms.extend(outside.iter().map(|(_, term)| match *term {
            Term::Whole(_) => Term::Whole(next(true)),
            Term::Part(dim, start, _) => Term::Part(dim, start, next(true)),
            Term::Product(ref factors) => Term::Product(Factors {
                sides: [(); 2].map(|()| next(false).movedim(0, -3).flatten(-3, -2)),
                ..*factors
            }),
        }));
        terms
    }
}
