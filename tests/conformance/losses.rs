//! Maps the cases of the losses onto the API.

use crate::args::{Args, Malformed, with};
use oxyfuse::prelude::*;

pub fn call(op: &str, args: &Args) -> Option<Vec<Tensor>> {
    /// The loss with the case's reduction, and each of its keywords as `Args` reads it.
    macro_rules! loss {
        ($loss:ident $(, $keyword:ident: $read:ident)* $(; $($tensor:ident),+)?) => {{
            let loss = $loss::new().reduction(reduction(args))$(.$keyword(args.$read(stringify!($keyword))))*;
            $($(let loss = with(loss, args.optional(stringify!($tensor), Args::tensor), $loss::$tensor);)+)?
            loss
        }};
    }
    let (x, target) = (|| args.tensor("input"), || args.tensor("target"));
    let output = match op {
        "cross_entropy" => {
            loss!(CrossEntropyLoss, ignore_index: int, label_smoothing: float; weight).forward(x(), target())
        }
        "nll_loss" => loss!(NllLoss, ignore_index: int; weight).forward(x(), target()),
        "mse_loss" => loss!(MseLoss).forward(x(), target()),
        "l1_loss" => loss!(L1Loss).forward(x(), target()),
        "huber_loss" => loss!(HuberLoss, delta: float).forward(x(), target()),
        "smooth_l1_loss" => loss!(SmoothL1Loss, beta: float).forward(x(), target()),
        "binary_cross_entropy" => loss!(BceLoss; weight).forward(x(), target()),
        "binary_cross_entropy_with_logits" => loss!(BceWithLogitsLoss; weight, pos_weight).forward(x(), target()),
        "kl_div" => loss!(KlDivLoss, log_target: bool).forward(x(), target()),
        "gaussian_nll_loss" => {
            loss!(GaussianNllLoss, full: bool, eps: float).forward(x(), target(), args.tensor("var"))
        }
        "poisson_nll_loss" => loss!(PoissonNllLoss, log_input: bool, full: bool, eps: float).forward(x(), target()),
        "triplet_margin_loss" => {
            let [anchor, positive, negative] = ["anchor", "positive", "negative"].map(|name| args.tensor(name));
            loss!(TripletMarginLoss, margin: float, p: float, eps: float, swap: bool)
                .forward(anchor, positive, negative)
        }
        _ => return None,
    };
    Some(vec![output])
}

fn reduction(args: &Args) -> Reduction {
    match args.str("reduction") {
        "mean" => Reduction::Mean,
        "sum" => Reduction::Sum,
        "batchmean" => Reduction::BatchMean,
        "none" => Reduction::None,
        other => Malformed::raise(format!("the reduction `{other}` is unknown")),
    }
}
