//! Deep learning with a plain PyTorch-style loop. Underneath, each step is fused into compiled kernels and, on CUDA,
//! replayed as one graph.
//!
//! # A model and its loop
//!
//! There is no compile call, step marker or capture. An op records what to do, and `step` runs all that was recorded.
//!
//! ```
//! use oxyfuse::prelude::*;
//!
//! #[derive(Module)]
//! struct Net {
//!     hidden: Linear,
//!     head: Linear,
//! }
//!
//! impl Forward for Net {
//!     fn forward(&self, x: &Tensor) -> Tensor {
//!         self.head.forward(&self.hidden.forward(x).gelu())
//!     }
//! }
//!
//! let device = Device::best();
//! let x = Tensor::linspace(-3.0, 3.0, 256).reshape((-1, 1)).to(device);
//! let y = (2.0 * &x).sin() + &x * 0.5;
//!
//! let model = Net { hidden: Linear::new(1, 64), head: Linear::new(64, 1) }.to(device);
//! let mut optimizer = AdamW::new(model.parameters(), 1e-2);
//! for _ in 0..500 {
//!     let loss = mse_loss(&model.forward(&x), &y);
//!     optimizer.zero_grad();
//!     loss.backward();
//!     optimizer.step();
//! }
//! assert!(mse_loss(&model.forward(&x), &y).item() < 0.1);
//! ```
//!
//! Names, argument order, defaults, broadcasting and type promotion are PyTorch's. A wrong shape, dtype or device
//! panics at the caller's line; files, devices and memory give a [`Result`].
//!
//! # Tensors and gradients
//!
//! A [`Tensor`] is an immutable value that is cheap to clone. Its dtype and [`Device`] are values too, so it has no type
//! parameters. Reading one, with `item`, `to_vec` or `Display`, waits for it: read a loss now and then, not at each step.
//!
//! ```
//! use oxyfuse::prelude::*;
//!
//! let x = Tensor::from_vec(vec![1.0, 2.0, 3.0, 4.0], [2, 2]).to(Device::best()).with_grad();
//! let y = (x.matmul(&x.t()) + 1.0).slice((.., -1)).sum();
//! y.backward();
//! assert_eq!(y.item(), 38.0);
//! assert_eq!(x.grad().unwrap().to_vec(), [3.0, 4.0, 7.0, 10.0]);
//! ```
//!
//! [`grad`] gives gradients that can be differentiated again, [`no_grad`] and [`autocast`] set modes for a closure, and
//! [`explain`] and [`profile`] show what was fused.
//!
//! # Layers, data and the trainer
//!
//! State lives in a [`Param`] or a [`Buffer`], and `#[derive(Module)]` finds it in a struct's fields. PyTorch's keyword
//! arguments are builder methods. A [`DataLoader`] builds and uploads batches on other threads, for a loop of your own
//! or for a [`Trainer`].
//!
//! ```
//! use oxyfuse::prelude::*;
//!
//! // Noisy images, some of which are brighter.
//! manual_seed(0);
//! let labels = Tensor::randint(0, 2, [256]);
//! let images = Tensor::randn([256, 1, 8, 8]) + labels.reshape((-1, 1, 1, 1));
//! let loader = DataLoader::new(TensorDataset::new(images, labels), 32).shuffle(true);
//!
//! let model = Sequential::new()
//!     .add(Conv2d::new(1, 8, 3).padding(1))
//!     .add(Relu)
//!     .add(MaxPool2d::new(2))
//!     .add(Flatten::new())
//!     .add(Linear::new(8 * 4 * 4, 2))
//!     .to(Device::best());
//! let mut optimizer = AdamW::new(model.parameters(), 1e-2);
//! let history = Trainer::new(&model, &mut optimizer, cross_entropy)
//!     .epochs(8)
//!     .schedule(CosineAnnealingLr::new(1e-2, 8 * 6))
//!     .validation_split(0.25)
//!     .metric(Metric::accuracy())
//!     .fit(&loader)?;
//! assert!(history.epochs[7].validation.as_ref().unwrap().metrics["accuracy"] > 0.9);
//! # Ok::<(), Error>(())
//! ```
//!
//! | For | See |
//! |---|---|
//! | Layers | [`Linear`], [`Conv2d`], [`BatchNorm2d`], [`Lstm`], [`MultiheadAttention`], [`Transformer`], [`init`] |
//! | Optimizing | [`Optimizer`], [`AdamW`], [`Sgd`], [`Muon`], [`Schedule`], [`GradScaler`], [`Ema`] |
//! | Data | [`Dataset`], [`Padded`], [`StreamLoader`], [`Table`], [`Mnist`], [`random_split`], [`map_chunks`] |
//! | Published models | [`models`], [`generate()`], [`Lora`] |
//! | Inside a model | [`Module::capture`], [`Module::submodule`], [`vmap`] |
//! | Ops of your own | [`Tensor::with_derivative`], [`CustomKernel`] |
//!
//! # Saving and resuming
//!
//! [`save`] writes safetensors. [`load`] also reads PyTorch's state dicts, whose names the layers share. A [`Checkpoint`]
//! adds the optimizer, the step and the random state.
//!
//! ```
//! use oxyfuse::prelude::*;
//! # let folder = tempfile::tempdir().unwrap();
//! # let path = folder.path().join("run.safetensors");
//!
//! let model = Linear::new(4, 2);
//! Checkpoint::new(&model, &AdamW::new(model.parameters(), 1e-3), 1000).save(&path)?;
//!
//! let resumed = Linear::new(4, 2).to(Device::best());
//! let mut optimizer = AdamW::new(resumed.parameters(), 1e-3);
//! let checkpoint = Checkpoint::load(&path)?;
//! checkpoint.restore(&resumed, &mut optimizer)?;
//! assert_eq!((checkpoint.step(), resumed.weight.tensor().to_vec()), (1000, model.weight.tensor().to_vec()));
//! # Ok::<(), Error>(())
//! ```
//!
//! # Environment
//!
//! | Variable | Effect |
//! |---|---|
//! | `OXYFUSE_DEVICE` | What [`Device::best`] returns |
//! | `OXYFUSE_EAGER=1` | Each op runs at once, unfused and without replay |
//! | `OXYFUSE_CACHE` | The folder of compiled kernels; `oxyfuse` in the platform's cache folder by default |
//! | `OXYFUSE_CUDA_LIBS` | Folders to search for NVIDIA's libraries, such as pip's `nvidia` folder |
//! | `OXYFUSE_GROUP_TIMEOUT` | The seconds that a rank of a [`distributed`] group waits for the others; 300 by default |

#![warn(missing_docs, clippy::undocumented_unsafe_blocks)]
#![deny(unsafe_code)]

#[cfg(not(target_endian = "little"))]
compile_error!("oxyfuse needs a little-endian target");

// The derive's output names the crate, here as elsewhere.
extern crate self as oxyfuse;

#[allow(unsafe_code)]
mod backend;
#[cfg(feature = "chat")]
pub mod chat;
mod compiler;
mod data;
mod device;
pub mod distributed;
pub mod distributions;
mod dtype;
mod error;
mod fp8;
mod generate;
mod graph;
#[cfg(feature = "hub")]
pub mod hub;
mod io;
mod ir;
mod layout;
mod lora;
mod memory;
pub mod models;
mod nn;
#[cfg(feature = "onnx")]
pub mod onnx;
mod optim;
mod origin;
mod runtime;
pub mod serve;
mod shield;
mod target;
mod tensor;
pub mod testing;
#[cfg(test)]
mod tests;
mod train;
#[cfg(feature = "vision")]
pub mod vision;

/// All that a program usually needs.
pub mod prelude {
    pub use crate::{
        data::{
            DataLoader, Dataset, Mnist, Padded, Pass, Samples, StreamLoader, Subset, Table, TableOptions,
            TensorDataset, TokenFiles, map_chunks, map_reduce_chunks, random_split,
        },
        device::{Device, Stats},
        dtype::DType,
        error::{Error, Result},
        generate::{GenerateOptions, KvCache, LanguageModel, generate, generate_stream},
        io::*,
        lora::{Lora, LoraOptions},
        nn::*,
        optim::*,
        runtime::profile,
        tensor::{
            AttentionOptions, AvgPoolOptions, BceLoss, BceWithLogitsLoss, By, ContrastiveLoss, ConvOptions,
            ConvTransposeOptions, CosineEmbeddingLoss, CrossEntropyLoss, CtcLoss, CustomKernel, DiceLoss, Ellipsis,
            EmbeddingBagMode, EmbeddingBagOptions, EmbeddingOptions, FftNorm, FftOptions, FocalLoss, GaussianNllLoss,
            GridPadding, GridSampleOptions, HuberLoss, InfoNceLoss, InterpolateMode, InterpolateOptions, KlDivLoss,
            L1Loss, MarginRankingLoss, MaxPoolOptions, MelScale, MseLoss, NewAxis, NllLoss, PadMode, PoissonNllLoss,
            PowerErrorLoss, QuantileInterpolation, Reduction, ScanOptions, ScatterReduction, SigmoidFocalLoss,
            SmoothL1Loss, StftOptions, Tensor, ThreadModes, TripletMarginLoss, VarOptions, adaptive_avg_pool1d,
            adaptive_avg_pool2d, adaptive_max_pool1d, adaptive_max_pool2d, allow_tf32, autocast, avg_pool1d,
            avg_pool2d, avg_pool3d, binary_cross_entropy, binary_cross_entropy_with_logits, checkpoint,
            contrastive_loss, conv_transpose1d, conv_transpose2d, conv_transpose3d, conv1d, conv2d, conv3d,
            cosine_embedding_loss, cosine_similarity, cross_entropy, ctc_loss, detect_anomaly, dice_loss, dropout,
            embedding, embedding_bag, embedding_with, explain, focal_loss, gaussian_nll_loss, grad, grid_sample,
            group_norm, grouped_matmul, hessian, huber_loss, info_nce_loss, instance_norm, interpolate, jacobian, jvp,
            kl_div, l1_loss, layer_norm, linear, manual_seed, margin_ranking_loss, max_pool1d, max_pool2d, max_pool3d,
            mse_loss, nll_loss, no_grad, normalize, one_hot, pad, pad_sequence, pixel_shuffle, pixel_unshuffle,
            poisson_nll_loss, power_error_loss, realize, rms_norm, scaled_dot_product_attention, scan,
            sigmoid_focal_loss, smooth_l1_loss, triplet_margin_loss, unfold, vmap,
        },
        train::{
            Average, ConfusionMatrix, Epoch, History, Meter, Metric, Scores, Step, Trainer, accuracy, top_k_accuracy,
        },
    };
    pub use half::{bf16, f16};
    pub use oxyfuse_derive::Module;
}

pub use data::{Batches, Loader, StreamBatches, Tensors};
pub use dtype::{Element, Scalar};
pub use generate::{Token, TokenStream};
#[doc(inline)]
pub use prelude::*;
pub use runtime::{Explanation, Profile};
pub use tensor::{Dim, Dims, Operand, Ranges, ScorePositions, Shape, Stepped};
pub use train::Plot;
#[cfg(feature = "tensorboard")]
pub use train::SummaryWriter;

/// Runs the examples in the docs as tests.
#[cfg(doctest)]
#[doc = include_str!("../docs/attention.md")]
#[doc = include_str!("../docs/autograd.md")]
#[doc = include_str!("../docs/data.md")]
#[doc = include_str!("../docs/files.md")]
#[doc = include_str!("../docs/generation.md")]
#[doc = include_str!("../docs/large.md")]
#[doc = include_str!("../docs/laziness.md")]
#[doc = include_str!("../docs/lora.md")]
#[doc = include_str!("../docs/quantization.md")]
#[doc = include_str!("../docs/models.md")]
#[doc = include_str!("../docs/modules.md")]
#[doc = include_str!("../docs/porting.md")]
#[doc = include_str!("../docs/pytorch.md")]
#[doc = include_str!("../docs/serving.md")]
#[doc = include_str!("../docs/speed.md")]
#[doc = include_str!("../docs/training.md")]
struct Docs;
