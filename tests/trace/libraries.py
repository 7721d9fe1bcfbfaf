"""A small GPT-2, trained under Lightning or sampled with `generate`.

libraries.py DEVICE TASK [SEED]
"""

import sys

import torch
import transformers

device, task, seed = [*sys.argv[1:], "0"][:3]
torch.manual_seed(0)
config = transformers.GPT2Config(vocab_size=500, n_positions=64, n_embd=64, n_layer=2, n_head=2)
model = transformers.GPT2LMHeadModel(config)
ids = torch.randint(500, (24, 16))
torch.manual_seed(int(seed))

if task == "lightning":
    import lightning

    class Language(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model.train()

        def training_step(self, batch, _):
            loss = self.model(batch, labels=batch).loss
            self.log("loss", loss)
            return loss

        validation_step = training_step

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 1e-3)

    batches = torch.utils.data.DataLoader(ids, 4, shuffle=True, num_workers=1)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(
        accelerator=device, devices=1, max_epochs=1, precision="bf16-mixed", **quiet
    )
    trainer.fit(Language(), batches, torch.utils.data.DataLoader(ids[:8], 4))
    print("result", [each.double().sum().item().hex() for each in model.parameters()])
else:
    options = {"cache_implementation": "static"} if task == "static" else {}
    prompt = ids[:2, :4].to(device)
    tokens = (
        model.to(device)
        .eval()
        .generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            do_sample=True,
            min_new_tokens=6,
            max_new_tokens=6,
            **options,
        )
    )
    print("result", tokens.tolist())
