// The parameters of an exchange between cards, and what a card keeps from one to the next.
#pragma once

#include "tensors.h"

enum ExchangeGeometry {
    EXCHANGE_THREADS = 256,
    EXCHANGE_MAX_BLOCKS = 64,
    EXCHANGE_MAX_CARDS = 64,
    EXCHANGE_MAX_ADDENDS = 2,
};

// What a card tells the host, in the host's memory.
typedef struct Receipts {
    // Zero, or the exchange at which this card gave up, times 2^32, plus one more than the card that it waited for.
    uint64_t failure;
    // Each block writes the number of a run's last exchange here, if it has succeeded.
    uint32_t numbers[EXCHANGE_MAX_BLOCKS];
} Receipts;

// A card's post lies in its own memory. The host fills it once, and kernels then keep it up to date, whichever
// graph they are in.
typedef struct Post {
    // How long a card waits for another.
    uint64_t patience_ns;
    uint64_t receipts;
    // Card c's mailboxes start at inbox + 2 * c * mailbox_bytes. Exchanges of even and odd numbers have one each.
    uint64_t inbox, mailbox_bytes;
    // The inboxes that this card writes to, ending at a zero: one that all cards read, or each other card's own.
    uint64_t destinations[EXCHANGE_MAX_CARDS];
    // The exchanges so far. Each block has its own count, so that none changes what another has yet to read.
    uint32_t numbers[EXCHANGE_MAX_BLOCKS];
    uint32_t has_failed, padding;
} Post;

// out = the senders' parts, added in the order of the cards, plus the addends. With `joins`, each row of out is that
// row of every part, end to end. The extent is a part's.
typedef struct ExchangeParams {
    Extent extent;
    Rows part, out;
    Rows addends[EXCHANGE_MAX_ADDENDS];
    uint64_t post;
    // A bit for each card that has a part.
    uint64_t senders;
    uint32_t card, cards;
    // The last exchange of a run sends the receipts.
    uint32_t is_last;
    uint32_t joins;
} ExchangeParams;

// Rounds a matrix that is a card's part of a large sum. The extent counts groups of four values.
typedef struct RoundPartParams {
    Extent extent;
    Rows part, out;
} RoundPartParams;

// out = the rounded parts, added in order, plus the addends. The extent counts groups of four values.
typedef struct SumRoundedParams {
    Extent extent;
    uint64_t parts[EXCHANGE_MAX_CARDS];
    uint64_t part_stride;
    Rows addends[EXCHANGE_MAX_ADDENDS];
    Rows out;
    uint32_t part_count, unused;
} SumRoundedParams;
